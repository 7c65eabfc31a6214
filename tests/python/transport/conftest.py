import pytest

from support.hosts import hosts_on_a_switch


@pytest.fixture
def hosts():
    with hosts_on_a_switch(3) as made:
        yield made
