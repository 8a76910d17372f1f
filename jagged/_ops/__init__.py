"""Operations over bare arrays, each written once for both devices."""
