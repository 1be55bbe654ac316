"""What a figure must reach, and the table of those."""

import operator

Target = tuple[str, float, str, float]
"""A name, the figure, >= or <=, and its bound."""

_SENSES = {">=": operator.ge, "<=": operator.le}


def show_targets(targets: list[Target]) -> bool:
    """Whether all are met."""
    met = [_SENSES[sense](value, bound) for _, value, sense, bound in targets]
    print("\n| | Measured | Target | |\n|---|--:|--:|---|")
    for (name, value, sense, bound), good in zip(targets, met, strict=True):
        print(f"| {name} | {value:.3g} | {sense} {bound} | {'met' if good else 'MISSED'} |")
    return all(met)
