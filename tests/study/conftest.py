"""Models that the study tests share, so that they share compiled programs too."""

import pytest

import jaxmarkov as jm


@pytest.fixture(scope="session")
def chain():
    return jm.Chain([[0.625, 0.25, 0.125], [0.125, 0.5, 0.375], [0.25, 0.125, 0.625]])


@pytest.fixture(scope="session")
def process():
    return jm.Process([[0, 0.4, 0.1], [0.2, 0, 0.3], [0, 0, 0]], states=["well", "ill", "dead"])
