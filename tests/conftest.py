import pytest


@pytest.fixture(autouse=True)
def faults_may_not_raise(monkeypatch):
    """For users the search passes over a fault that raises, which would hide a broken one here."""
    monkeypatch.setattr("numtoolkit._search.search.FORGIVEN", ())
