"""An inconclusive case is a failure wherever a verdict is used, and never "no fault"."""

import json

import numpy as np
import pytest
from support.planted import BF16, F32

import numtoolkit as nt
from numtoolkit._cli import main

X = np.random.default_rng(0).standard_normal((4, 4096)).astype(BF16)


def summed_to(actual):
    return nt.Case("sum", {"x": X}, actual.astype(BF16), axis=1, accumulate="bfloat16")


ZEROS, RIGHT = summed_to(np.zeros(4)), summed_to(F32(X).sum(1))


def test_the_assertion_fails_but_not_for_an_output_that_meets_the_float32_budget():
    nt.assert_accurate(RIGHT.actual, "sum", {"x": X}, **RIGHT.params)
    with pytest.raises(AssertionError, match="inconclusive"):
        nt.assert_accurate(ZEROS.actual, "sum", {"x": X}, **ZEROS.params)


@pytest.mark.parametrize("command", ["investigate", "triage"])
def test_the_command_line_exits_with_1(command, tmp_path, capsys):
    ZEROS.save(path := tmp_path / "zeros.safetensors")
    assert main([command, str(path if command == "investigate" else tmp_path), "--json"]) == 1
    facts = json.loads(capsys.readouterr().out)
    assert facts.get("groups", [facts])[0]["verdict"] == "inconclusive"


def test_a_sweep_does_not_pass_and_says_why():
    swept = nt.sweep([RIGHT, ZEROS])
    assert not swept
    assert "1 inconclusive" in repr(swept)


def test_a_new_build_is_not_said_to_be_within_rounding():
    story = " ".join(nt.compare_builds(RIGHT, RIGHT.actual, ZEROS.actual).summary)
    assert "zeros would pass too" in story
    assert "Both builds" not in story


def test_a_report_does_not_say_that_no_fault_was_found(tmp_path):
    found = nt.investigate(ZEROS)
    found.save(tmp_path / "report.html")
    for page in (found._repr_html_(), (tmp_path / "report.html").read_text("utf-8")):
        assert "too little can be judged" in page
        assert "no fault" not in page


def test_there_is_nothing_to_bisect():
    with pytest.raises(nt.InputError, match="no cause to bisect for"):
        nt.bisect(ZEROS)
