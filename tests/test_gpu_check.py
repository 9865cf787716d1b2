"""The driver of `make gpu-check`, on stages that need neither a GPU nor the simulator."""

import inspect
import pkgutil
import signal

import filelock
import pandas as pd
import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage

# It starts a process that holds a lock, and then stops answering.
HANGS = """
import signal, subprocess, sys, time
holder = "import filelock, time; lock = filelock.FileLock({lock!r}); lock.acquire(); print(); time.sleep(600)"
subprocess.Popen([sys.executable, "-uc", holder], stdout=subprocess.PIPE).stdout.readline()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
time.sleep(600)
"""


def stage(name, expression, due=1.0, **order):
    return Stage(name, due, "builtins:eval", (expression,), **order)


def test_a_stage_that_fails_crashes_or_hangs_does_not_stop_the_others(tmp_path, capsys):
    lock = str(tmp_path / "held.lock")
    stages = [
        stage("hangs", f"exec({HANGS.format(lock=lock)!r})", due=0.005),
        stage("fails", "False, 'too far off'"),
        stage("raises", "1 / 0"),
        stage("crashes", "__import__('signal').raise_signal(9)"),
        stage("absent", "None, 'no such library'"),
        stage("dependent", "True, ''", needs=("fails",)),
        stage("last", "True, 'fine'", after=("hangs", "fails", "raises", "crashes", "dependent")),
    ]
    outcomes = gpu_check.run(stages, 600, tmp_path, tmp_path)
    assert [outcome[:2] for outcome in outcomes.values()] == [
        ("FAILED", "out of time"),
        ("FAILED", "too far off"),
        ("FAILED", "ZeroDivisionError: division by zero"),
        ("FAILED", "ended by signal 9"),
        ("not run", "no such library"),
        ("not run", "needs fails"),
        ("ok", "fine"),
    ]
    assert "Traceback" in capsys.readouterr().out
    filelock.FileLock(lock).acquire(timeout=60)


@pytest.mark.parametrize(("device", "other", "code"), [(True, None, 0), (True, False, 1), (None, True, 2)])
def test_the_exit_code_tells_pass_fail_and_no_gpu(device, other, code, monkeypatch, tmp_path):
    stages = [stage("jax", f"{device}, ''"), stage("other", f"{other}, ''", needs=("jax",))]
    monkeypatch.setattr(gpu_check, "with_rendering", lambda *_: stages)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert gpu_check.main(logs=tmp_path) == code


def test_every_stage_can_be_called_and_has_time_left_when_all_before_it_hang(tmp_path):
    due = {}
    for one in gpu_check.with_rendering(gpu_check.simulator_stages(tmp_path, None, 2, True), tmp_path):
        assert all(due[name] < one.due <= 1 for name in one.needs + one.after), one.name
        due[one.name] = one.due
        inspect.signature(pkgutil.resolve_name(one.function)).bind(*one.arguments)


@pytest.mark.parametrize("change", [{"P_col": 0.6}, {"RC": float("nan")}, {"term_reason": "timeout"}])
def test_a_rare_episode_may_differ_from_the_cpu(change, tmp_path):
    scores = dict.fromkeys(gpu_check.FACTORS, 1.0) | {"RouteDS": 100.0, "term_reason": "destination_arrival"}
    cpu, gpu = tmp_path / "cpu.pkl", tmp_path / "gpu.pkl"
    pd.DataFrame([scores | {"scene": f"s{n}"} for n in range(8)]).to_pickle(cpu)
    for changed, passes in (0, True), (1, True), (2, False):
        rows = [scores | {"scene": f"s{n} copy {n}"} | (change if n < changed else {}) for n in range(8)]
        pd.DataFrame(rows[::-1]).to_pickle(gpu)
        passed, finding = gpu_check.compare(cpu, gpu)
        assert passed == passes and ("s0 differs" in finding) == bool(changed)
