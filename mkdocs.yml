site_name: jagged-tbe
strict: true
exclude_docs: "*.py"
use_directory_urls: false  # so that site/index.html opens with no server
validation:
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light theme}

extra_css: [reference/site.css]

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:  # It reads the source, and imports nothing.
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            extensions: [docs/reference/docstrings.py]
            docstring_style: null
            filters: ["!^_", "^__(call|getitem)__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_source: false
            show_root_toc_entry: false
            line_length: 90

nav:
  - Home: index.md
  - concepts.md
  - Prepare: [data.md, jagged.md, ids.md]
  - Train: [api.md, losses.md, optimizers.md, models.md, sequences.md, pytorch.md, jax.md]
  - Scale and serve: [cuda.md, sharding.md, storage.md, quantization.md]
  - Look up: [from-torchrec.md, performance.md, file-format.md, architecture.md]
  - API reference:
      - reference/jagged.md
      - reference/jagged.reference.md
      - reference/optim.md
      - reference/optim.rowmath.md
      - reference/tbe.md
      - reference/tbe.distributed.md
      - reference/tbe.torch.md
      - reference/tbe.reference.md
