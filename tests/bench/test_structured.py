import pytest

from bench.load import LoadError
from bench.structured import CROWD, Turn, paces, record_schema, table


def test_pace_counts_only_the_time_in_which_all_streams_run():
    fast_while_alone = [0.1, 0.2, 0.3, 1, 2, 3, 4, 5, 5.1, 5.2]
    assert paces([fast_while_alone, [1, 3, 5]]) == [1.0, 0.5]


def test_streams_that_never_overlap_have_no_pace():
    with pytest.raises(LoadError):
        paces([[0, 1], [2, 3]])


def test_a_crowds_schemas_have_from_4_to_20_fields():
    assert {len(record_schema(n)["required"]) for n in range(CROWD)} == set(range(4, 21))


def test_the_ratio_is_taken_within_each_round():
    turns = [(Turn(plain, 1), Turn(schemas, 1)) for plain, schemas in [(10, 9), (20, 8), (4, 4)]]
    assert "| the plain stream | 10.0 | 8.0 | 0.90 | 0.40 to 1.00 |" in table(turns)
