"""The kernel uses a form of the op that cancels or underflows."""

from collections.abc import Iterator

import numpy as np

from numtoolkit._arithmetic import rewrites
from numtoolkit._arithmetic.order import SERIAL, TREE
from numtoolkit._faults import precision, styles
from numtoolkit._faults.fault import Fault
from numtoolkit._faults.flush_to_zero import with_steps_flushed
from numtoolkit._faults.hypothesis import Hypothesis
from numtoolkit._faults.scene import Scene


def _propose(scene: Scene) -> Iterator[Hypothesis]:
    yield from _underflows(scene)
    for form, formula in scene.forms.items():
        if form.fix is None:
            continue
        for variant in (
            styles.closest_style(scene, formula),
            with_steps_flushed(formula, scene.working),
        ):
            yield Hypothesis(form.description, variant, rarity=3, fix=form.fix)
        for fmt, variant in precision.chained(scene.problem, formula):
            yield Hypothesis(f"{form.description} in {fmt}", variant, rarity=7, fix=form.fix)
        ordered = [rewrites.accumulated(formula, order) for order in (TREE, SERIAL)]
        if scene.errs_like(formula, *(f for f in ordered if styles.is_affordable(scene, f))):
            yield Hypothesis(
                form.description,
                formula,
                rarity=3,
                fix=form.fix,
                fingerprint="The errors are as large as that form makes them on these inputs.",
            )


def _underflows(scene: Scene) -> Iterator[Hypothesis]:
    """The op's own formula can lose everything to underflow, as squares of tiny values do."""
    for node in scene.formula.find("square", "mul", "prod"):
        size = np.abs(scene.exact(node))
        if node.step == "prod" or ((size > 0) & (size < scene.working.smallest_normal)).any():
            orders = (None, SERIAL, TREE) if node.step == "prod" else (None,)
            for formula in (rewrites.accumulated(scene.formula, order) for order in orders):
                if styles.is_affordable(scene, formula) and np.isfinite(scene.actual).all():
                    yield Hypothesis(f"{node} underflows in {scene.working}", formula, rarity=2)


FAULT = Fault(
    "unstable_formula",
    "imprecise",
    "Scale the values by their largest magnitude first, or compute in a type with more range.",
    _propose,
    is_in_the_formula=True,
)
