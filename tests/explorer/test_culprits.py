import numpy as np
import pytest
from support.displays import Driver

import numtoolkit as nt

pytest.importorskip("anywidget")
torch = pytest.importorskip("torch")


def test_a_click_in_a_models_plot_opens_the_nearest_culprit():
    layers = (torch.nn.Tanh, torch.nn.Sigmoid, torch.nn.Tanh, torch.nn.Softplus)
    model, reference = (torch.nn.Sequential(*(layer() for layer in layers)) for _ in range(2))
    x = torch.from_numpy(np.linspace(-3, 3, 96, dtype="f4"))
    top, status = nt.locate(model, (x,), reference=reference).explore().children
    assert ("no culprit" in top.children[0].value, status.value) == (True, "")

    model[0].forward, model[3].forward = (lambda x: 2 * x.tanh()), torch.relu
    view = nt.locate(model, (x,), reference=reference, seconds=0).explore()
    _, plot, choice = view.children[0].children
    for along, name, op in [(0.9, "3", "Softplus"), (0.2, "0", "Tanh")]:
        plot._handle_custom_msg({"along": along}, [])
        assert choice.label == name
        driver = Driver(view.children[2])
        assert op in driver.heading
        assert driver.read("Source").startswith("There is no source to show")
