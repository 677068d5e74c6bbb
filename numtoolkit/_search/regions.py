"""The parts of an output that a code path of their own may have written: tails, edges, lanes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numtoolkit._engine import boxes
from numtoolkit._engine.boxes import Box, Span
from numtoolkit._engine.passes import summarise_problem
from numtoolkit._engine.problem import Problem
from numtoolkit._graph import build
from numtoolkit._graph.rows import Rows, resized
from numtoolkit._hypotheses.sample import Sample
from numtoolkit._measure.pattern import FailurePattern, find_pattern

_LARGEST_SHARE = 0.75  # of the rows


def regions_around(sample: Sample) -> Iterator[tuple[str, Sample]]:
    """Yield whole rows, evenly spaced, that hold every failing element, and where they lie."""
    problem, rows = sample.problem, sample.rows
    if rows is None:
        return
    # The user's axes name the region, if they differ from the frame's only by those of length 1.
    own, users = (
        [a for a, n in enumerate(shape) if n > 1] for shape in (problem.shape, sample.shape)
    )
    is_alike = [problem.shape[a] for a in own] == [sample.shape[a] for a in users]
    pattern = sample.pattern if is_alike else find_pattern(problem, problem.shape)
    box, places = boxes.whole(problem.shape), []
    for axis, shown in zip(own, users if is_alike else own, strict=True):
        if axis not in rows.axes and shown in pattern.hit:
            hit = pattern.hit[shown]
            period = int(np.gcd.reduce(np.diff(hit))) if len(hit) > 2 else 1
            if len(chosen := range(hit[0], hit[-1] + 1, period)) < problem.shape[axis]:
                box = boxes.with_span(box, axis, _span(chosen))
                places.append(f"{_indices(chosen)} on axis {shown}")
    regions: list[tuple[str, Problem, Box]] = [(" and ".join(places), problem, box)]
    if len(own) > 1 and (flat := _flattened(problem)) is not None:
        chosen = _flat_run(pattern)
        if len(chosen) < boxes.volume(box):
            regions.append((f"flat {_indices(chosen)}", flat, (_span(chosen),)))
    for words, whole, part in regions:
        if boxes.volume(part) <= _LARGEST_SHARE * problem.root.size:
            summary, is_same = summarise_problem(whole, part), whole is problem
            forms = sample.own_forms if is_same else ()
            changes = {"own_forms": forms, "before": None, "extra": (), "region": part}
            yield words, replace(sample, problem=whole, summary=summary, **changes)  # type: ignore[arg-type]


def _flat_run(pattern: FailurePattern) -> range:
    return range(pattern.first, pattern.last + 1, pattern.period if pattern.count > 2 else 1)


def _span(chosen: range) -> Span:
    return chosen if chosen.step == 1 else tuple(chosen)


def _flattened(problem: Problem) -> Problem | None:
    """Return an elementwise problem along one axis, as a kernel sees it."""
    size, shapes = problem.root.size, {leaf.size for leaf in problem.leaves}
    has_positions = any(node.kind == "positions" for node in problem.nodes)
    if problem.rows is None or problem.rows.axes or has_positions or shapes - {size}:
        return None
    rows = Rows((size,), ())
    root = resized(problem.root, rows, lambda tensor: build.reshape(tensor, (size,)))
    return problem.reshaped((size,)).but(root=root, rows=rows)


def _indices(chosen: range) -> str:
    if len(chosen) == 1:
        return f"index {chosen[0]:,}"
    steps = f" in steps of {chosen.step:,}" if chosen.step > 1 else ""
    return f"indices {chosen[0]:,} to {chosen[-1]:,}{steps}"
