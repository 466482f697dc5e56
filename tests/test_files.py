"""Saving, loading and stacking."""

import contextlib
import pathlib
import re

import chex
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp import problems
from tests import models, reference, sparse_models
from tests.test_storages import uneven

CLEAN = """state,action,next_state,probability,reward
0,0,0,0.5,5
0,0,1,0.25,4.5
0,0,1,0.25,5.5
0,1,1,1,10
1,0,1,1,-1
"""
SAVED = pathlib.Path(__file__).parent / "saved"


def assert_same(found, expected):
    assert type(found) is type(expected)
    chex.assert_trees_all_equal(found, expected, strict=True)


KINDS = {
    "batch": lambda rng: jm.MDP(
        *models.full_rows(rng, 3, 2, (2,)), [[0.1], [1 - 1e-9]], mask=[[1, 0]] * 3, minimize=True
    ),
    "averaged": lambda rng: jm.MDP(
        models.full_rows(rng, 3, 2)[0] / 2,
        discount=1,
        transition_rewards=rng.random((3, 2, 3)),
        terminal=[0, 0, 1],
        substochastic=True,
    ),
    "float32 rows": lambda rng: jm.MDP(np.full((3, 1, 3), 1 / 3, np.float32), [[0.1]] * 3, 0.9),
    "lists": lambda rng: sparse_models.savings(rng, 20, 2).mdp(0.9),
    "uneven": lambda rng: jm.MDP(uneven(rng).matrix(), rng.random((41, 3)), 0.9),
    "reward process": lambda rng: jm.MRP([[0.1, 0.9], [1, 0]], [1, 0.3], 0.9),
}


@pytest.mark.smoke
@pytest.mark.parametrize("kind", KINDS)
def test_round_trip_is_exact(default_promotion, dtype, rng, tmp_path, kind):
    model = KINDS[kind](rng)
    jm.save(tmp_path / "model", model)
    assert_same(jm.load(tmp_path / "model"), model)


def test_function_is_saved_as_lists(never_stored, tmp_path):
    mdp = problems.inventory(1, max_demand=20)
    jm.save(tmp_path / "model.npz", mdp)
    loaded, v = jm.load(tmp_path / "model.npz", discount=0.5), np.arange(11.0)
    assert_allclose(jm.q_values(loaded, v * 0.99 / 0.5), jm.q_values(mdp, v), rtol=1e-13)


def test_format_1_still_opens():
    mdp = jm.load(SAVED / "format_1.npz")
    assert (mdp.minimize, mdp.substochastic, mdp.batch_shape) == (True, True, (2,))
    assert_array_equal(mdp.discount, [0.5, 1])
    v = np.arange(8.0)
    expected = np.full((2, 8, 2), 1.0)
    expected[:, :, 1], expected[:, 0, 0], expected[:, 7] = (
        np.inf,
        1 + np.array([0.5, 1]) * 21 / 16,
        0,
    )
    expected[:, 7, 1] = np.inf
    assert_allclose(jm.q_values(mdp, v), expected)


def test_format_2_still_opens(tmp_path):
    mdp = jm.load(SAVED / "format_2.npz")
    assert_array_equal(mdp.rewards[:, :, 0], [[4.5, 0], [7, 0]])
    jm.save(tmp_path / "model.npz", mdp)
    with np.load(tmp_path / "model.npz") as archive:
        assert archive["jaxmdp_format"] == 2
        assert archive["transition_rewards"][0, 0, 0].tolist() == [2, 4]
        assert archive["exit_probs"][0, 0, 0].tolist() == [0.25, 0.25]
        assert archive["exit_rewards"][0, 0, 0].tolist() == [-8, 20]
        assert archive["has_transition_rewards"].tolist() == [True, False]


def test_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    path.write_bytes(b"old")

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        jm.save(path, problems.forest())
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [
        ("model.npz", b"old")
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jaxmdp_format": 3}, "has format 3"),
        ({"transition_rewards": np.ones(3)}, "transition_rewards must have shape"),
        ({"jaxmdp_format": None}, "not from jaxmdp.save"),
        ({"probs": None}, "lacks a field"),
        ({"probs": np.array([{}])}, "allow_pickle"),
        ({"owners": np.full(8, 99)}, "belongs to no state"),
    ],
)
def test_foreign_archive(tmp_path, change, message):
    with np.load(SAVED / "format_1.npz") as archive:
        fields = {name: x for name, x in (dict(archive) | change).items() if x is not None}
    np.savez(tmp_path / "model.npz", **fields)
    with pytest.raises(ValueError, match=message):
        jm.load(tmp_path / "model.npz")


def test_archive_cut_anywhere(tmp_path):
    whole = (SAVED / "format_1.npz").read_bytes()
    for length in range(0, len(whole), 97):
        (tmp_path / "model.npz").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="corrupt or truncated"):
            jm.load(tmp_path / "model.npz")


def test_corrupt_zip_directory_raises_or_keeps_the_model(tmp_path):
    content, expected = (SAVED / "format_1.npz").read_bytes(), jm.load(SAVED / "format_1.npz")
    entry_start = content.index(b"PK\x01\x02")
    for index in *range(entry_start, entry_start + 46), *range(-22, 0):
        corrupt = bytearray(content)
        corrupt[index] ^= 0xFF
        (tmp_path / "model.npz").write_bytes(corrupt)
        with contextlib.suppress(ValueError):
            assert_same(jm.load(tmp_path / "model.npz"), expected)


def test_corrupt_array_header_raises(tmp_path):
    path = tmp_path / "model.npz"
    np.savez(path, jaxmdp_format=1, rewards=np.ones(4096))
    path.write_bytes(path.read_bytes().replace(b"<f8", b"<f4"))
    with pytest.raises(ValueError, match=r"corrupt or truncated \(rewards\.npy is longer"):
        jm.load(path)


def test_big_endian_archive(tmp_path):
    with np.load(SAVED / "format_1.npz") as archive:
        fields = {name: x.astype(x.dtype.newbyteorder(">")) for name, x in archive.items()}
    np.savez(tmp_path / "model.npz", **fields)
    assert_same(jm.load(tmp_path / "model.npz"), jm.load(SAVED / "format_1.npz"))


def load_text(tmp_path, text, **options):
    (tmp_path / "model.csv").write_bytes(text.encode())
    return jm.load(tmp_path / "model.csv", 0.95, **options)


def test_transition_list(tmp_path):
    mdp = load_text(tmp_path, CLEAN)
    assert_array_equal(mdp.mask, [[True, True], [True, False]])
    assert_allclose(jm.solve(mdp).values, [-8.57142857, -20], atol=3e-8)


def reversed_columns(text):
    return "\n".join(",".join([*line.split(",")[::-1], "note"]) for line in text.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").upper(),
        CLEAN.replace("next_state", '"Next State"').replace("0.25", "2.5E-1"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Café: state, action and more,,,,\n\n" + CLEAN,
        CLEAN.replace("\n", "\n\n,,,,\n  \n"),
        reversed_columns(CLEAN),
        "PK," + CLEAN.replace("\n", "\n7,").removesuffix("7,"),
    ],
    ids=range(9),
)
def test_as_spreadsheets_save_it(tmp_path, text):
    assert_same(load_text(tmp_path, text), load_text(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no header"),
        (CLEAN.split("\n", 1)[1], "found no header"),
        (CLEAN.split("\n", 1)[0] + "\n\n", "no rows below the header"),
        (CLEAN.replace("probability", "weight"), "line 1: the header has no column for the probab"),
        (reversed_columns(CLEAN).replace("note", "cost", 1), "'reward' and 'cost' could each be"),
        (reversed_columns(CLEAN).replace("note", "done", 1), "'done' is not understood"),
        ('s,a,to,p,r,note\n0,0,0,1,2,"big\n0,1,0,1,30,x\n', "line 2: a quote is not closed"),
        ("\0".join(CLEAN), "must be UTF-8"),
        (CLEAN[:-5], "line 6 has 4 fields"),
        (CLEAN[:-3], "line 6: the reward is missing"),
        (CLEAN[:-11], "line 3: the next state '1' has no rows of its own"),
        (
            "Title\n" + CLEAN.replace("\n0,1,1,1", "\n \n\n0,1,1,100%"),
            "line 8: the probability '100%'",
        ),
        (CLEAN.replace("0.5", "0.4"), "line 2: the probabilities of state 0, action 0 sum to 0.9,"),
        (CLEAN.replace("0.5", "-0.5"), r"line 2: the probability '-0.5' is not in \[0, 1\]"),
        (CLEAN.replace("4.5", "nan"), "line 3: the reward 'nan' is not finite"),
        (CLEAN.replace("0,1,1,1", "0,1.5,1,1"), "line 5: the action '1.5' is not a whole number"),
        (CLEAN.replace("0,1,1,1", "0,1,9999999999999,1"), "line 5: the next state '9+' makes"),
        (CLEAN.replace("0,1,1,1", "0,1e300,1,1"), "line 5: the action '1e300' makes"),
        (CLEAN.replace(",10", ',"1,000"'), "line 5: the reward '1,000' is ambiguous"),
        ("s;a;s';p;r\n0;0;0;1;10.000\n", "line 2: the reward '10.000' may have decimals or thous"),
    ],
    ids=lambda x: x[-12:],
)
def test_bad_file(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"model.csv: .*{message}"):
        load_text(tmp_path, text)


@pytest.mark.parametrize("separator", ";\t|")
@pytest.mark.parametrize("number", ["1.500", "1,500"])
def test_ambiguous_thousands_separator_raises(tmp_path, separator, number):
    text = f"s a to p r\n0 0 0 1 900\n0 1 0 1 {number}\n".replace(" ", separator)
    with pytest.raises(ValueError, match=f"line 3: the reward '{number}' may have decimals"):
        load_text(tmp_path, text)
    assert_array_equal(load_text(tmp_path, text.replace("500", "5000")).rewards, [[900, 1.5]])


def test_point_is_decimal_in_comma_separated_file(tmp_path):
    mdp = load_text(tmp_path, "s,a,to,p,r\n0,0,0,1,900\n0,1,0,1,1.500\n")
    assert_array_equal(mdp.rewards, [[900, 1.5]])


def add_column(title, default, last):
    """Return `CLEAN` with a column that has `last` on line 6 and `default` elsewhere."""
    cells = [title, *[default] * 4, last]
    return "".join(f"{row},{cell}\n" for row, cell in zip(CLEAN.split(), cells, strict=True))


@pytest.mark.parametrize(
    ("title", "default", "last"),
    [
        ("is_terminal", "0", "1"),
        ("Done?", "FALSE", "TRUE"),
        ("dones", "0.0", "1.0"),
        ("nextStateIsTerminal", "", "x"),
        ("End of episode", "no", "yes"),
        ("absorbing", "0", "1"),
        ("termination_probability", "0", "0.1"),
        ("not_done", "1", "0"),
        ("nonterminal", "True", "False"),
        ("action_mask", "1", "0"),
        ("is_forbidden", "0", "1"),
        ("discount", "0.95", "0.9"),
        ("Discount factor", '"0,95"', "95%"),
        ("gamma", "", "0"),
    ],
)
def test_extra_column_raises_only_if_it_changes_the_model(tmp_path, title, default, last):
    with pytest.raises(ValueError, match=re.escape(f"line 6: the column {title!r}")):
        load_text(tmp_path, add_column(title, default, last))
    mdp = load_text(tmp_path, add_column(title, default, default))
    assert_same(mdp, load_text(tmp_path, CLEAN))


@pytest.mark.parametrize("title", ["id", "end date", "terminal name", "discounted", "abandoned"])
def test_unrelated_column_is_ignored(tmp_path, title):
    assert_same(load_text(tmp_path, add_column(title, "0", "1")), load_text(tmp_path, CLEAN))


def test_discount_column_is_compared_with_each_discount(default_promotion, tmp_path):
    path = tmp_path / "model.csv"
    path.write_text(add_column("discount", "0.95", "0.95"))
    assert jm.load(path, np.float32(0.95)).discount == float(np.float32(0.95))
    for discount in None, [0.95, 0.5]:
        with pytest.raises(ValueError, match=r"line 2: the column 'discount' has '0\.95', but"):
            jm.load(path, discount)


@pytest.mark.slow
def test_costs_numbered_from_one_with_an_unlisted_goal(tmp_path):
    text = "from,action,to,prob,cost\n1,1,2,1,3\n1,2,2,1,2\n"
    solution = jm.solve(load_text(tmp_path, text, terminal_if_unlisted=True))
    assert_allclose(solution.values, [0, 2, 0])
    assert solution.policy[1] == 2


@pytest.mark.slow_except("float64-dense")
@pytest.mark.parametrize("storage", ["dense", "mixed"])
def test_stacking_changes_no_answer(dtype, rng, storage):
    arrays = [models.full_rows(rng, 3, 4), models.garnet(rng, 7, 2, 3), uneven(rng).arrays()]
    arrays = [(P, -R) for P, R in arrays]
    terminals, discounts = [None, np.arange(7) == 2, None], [0.9, 0.99, 0.9999]
    members = [
        jm.MDP(*x, g, terminal=t) for x, g, t in zip(arrays, discounts, terminals, strict=True)
    ]
    if storage == "mixed":
        matrix = sparse_models.Lists.of(np.arange(41), *arrays[2]).matrix()
        members[2] = jm.MDP(matrix, arrays[2][1], 0.9999)
    solution = jm.solve(jm.stack(members))
    assert solution.values.shape == (3, 41)
    for i, (P, R) in enumerate(arrays):
        exact = reference.optimal_values(P, R, discounts[i], terminals[i])
        assert reference.distance(solution.values[i, : len(R)], exact) <= solution.error_bound[i]


@pytest.mark.slow
def test_stacking_keeps_gains():
    batch = jm.stack([problems.forest(), jm.MDP([[[1]]], [[-2]], 1)])
    assert_allclose(jm.solve_average(batch).gain, [3.24, -2], rtol=1e-9)
    with pytest.raises(ValueError, match="model 1 differs"):
        jm.stack([problems.forest(), problems.queue()])


@pytest.mark.slow
def test_stacking_forgives_only_each_members_own_rounding(default_promotion):
    leaky = jm.MDP([[[1 - 5e-8]]], [[1]], 0.9999, substochastic=True)
    truncated = jm.MDP([[[0.999999]]], [[1]], 0.9999)
    rounded = jm.MDP(np.full((3, 1, 3), 1 / 3, np.float32), np.ones((3, 1)), 0.9999)
    values = jm.solve(jm.stack([leaky, rounded, truncated])).values
    assert_allclose(values[:, 0], [1 / (1 - 0.9999 * (1 - 5e-8)), 10_000, 10_000], rtol=1e-9)
