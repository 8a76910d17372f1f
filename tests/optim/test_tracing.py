"""When a rule is traced anew, and when an earlier trace serves."""

from dataclasses import dataclass

import numpy as np
from table_support import check_step, random_table

from optim import SGD, Adam, Optimizer
from tbe import EmbeddingBagCollection

IDS = {"f": [[1, 2], [2]]}


def test_a_changed_setting_takes_effect_at_once():
    optimizer = Adam()
    bags = EmbeddingBagCollection([random_table("f", 9, 4)], optimizer=optimizer)
    changes = [
        ("lr", 0.5),
        ("betas", (0.5, 0.6)),
        ("eps", 1.0),
        ("lr", 0.1),
        ("weight_decay", 0.3),
        ("lr", 0.5),
    ]
    for seed, (name, value) in enumerate(changes):
        check_step(bags, "cpu", IDS, seed=seed)
        setattr(optimizer, name, value)
        check_step(bags, "cpu", IDS, seed=seed + 10)


def test_a_built_in_rule_is_traced_once_for_equal_settings(monkeypatch):
    traced, rule = [], SGD.rule
    monkeypatch.setattr(SGD, "rule", lambda *arguments: traced.append(1) or rule(*arguments))
    bags = EmbeddingBagCollection([random_table(f"t{i}", 2, 4, optimizer=SGD(lr=0.4321)) for i in range(50)])
    for _ in range(3):
        bags.update({table.name: [[1]] for table in bags.tables}, np.ones((1, 200)))
    assert len(traced) == 1


def test_a_users_rule_sees_whatever_it_reads():
    schedule = {"lr": 0.0}

    @dataclass
    class Scheduled(Optimizer):
        def rule(self, t, w, g):
            return w - schedule["lr"] * g

    class Inherited(SGD):
        rule = Scheduled.rule

    for optimizer in (Scheduled(), Inherited()):
        bags = EmbeddingBagCollection([random_table("f", 9, 4)], optimizer=optimizer)
        for schedule["lr"] in (0.5, 0.1, 2.0):
            check_step(bags, "cpu", IDS)
