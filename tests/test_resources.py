import joblib
import pytest

from tfbert import resources


@pytest.fixture
def host(monkeypatch, tmp_path):
    def describe(own, launcher, files=()):
        monkeypatch.setattr(resources, "_cores_of", lambda process: set(range(launcher if process else own)))
        monkeypatch.setattr(resources, "_CGROUP", tmp_path)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)

    return describe


@pytest.mark.parametrize(
    ("own", "launcher", "ranks", "quota", "expected"),
    [
        (32, 32, 8, None, 4),
        (4, 32, 8, None, 4),  # Bound to cores of its own.
        (16, 32, 8, None, 4),  # Bound to a socket.
        (2, 2, 3, None, 1),
        (64, 64, 2, 8, 4),
        (64, 64, 1, 3, 3),
    ],
)
def test_a_rank_s_part_of_the_cores(host, monkeypatch, own, launcher, ranks, quota, expected):
    host(own, launcher)
    monkeypatch.setattr(joblib, "cpu_count", lambda: quota or own)
    assert resources.usable_cores(ranks) == expected


def test_a_container_s_memory_limit_counts(host):
    host(1, 1, {"memory.max": "max\n"})
    assert resources.usable_memory() > 2**28
    host(1, 1, {"memory.max": "1048576\n"})
    assert resources.usable_memory() == 2**20
    host(1, 1, {"memory.current": "1000\n"})
    assert resources.free_memory() == 2**20 - 1000
