"""`stratapool run` as a command: what it passes on, and what it refuses."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launching import DEFAULT, Served, command, environment, execute, launcher, program

EACH_KIND = Served(1, 1, 1)


def run(*words, **env):
    return execute(command(), "run", *words, **env)


def library() -> Path:
    return Path(command()).resolve().with_name("stratapool-preload")


def test_arguments_arrive_as_they_were():
    odd = ["", "two words", "--no-wait", "--", "'\"$HOME`*\\", "line\nbreak", "naïve", b"\xff\xfe"]
    outcome = run("--", "printf", r"%s\0", *odd)
    assert outcome.stdout.split("\0") == [*map(os.fsdecode, odd), ""]


def test_flags_after_the_program_are_the_programs():
    assert run("echo", "--report", "--help").stdout == "--report --help\n"


@pytest.mark.parametrize("status", [0, 1, 42, 255])
def test_the_exit_status_is_the_programs(status):
    assert run("--", "sh", "-c", f"exit {status}").status == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE])
def test_a_signal_reaches_the_program_and_its_death_shows(number):
    words = [*launcher(DEFAULT), "sh", "-c", "echo started; read line"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env=environment(), **pipes) as process:
        assert process.stdout.readline() == b"started\n"
        process.send_signal(number)
        assert process.wait(10) == -number


def test_child_processes_are_served():
    script = '"$0" each_kind && cd / && "$0" each_kind'
    outcome = execute(*launcher(DEFAULT), "sh", "-c", script, program("amounts"))
    assert (outcome.status, outcome.served) == (0, Served(2, 2, 2))


def test_a_run_inside_a_run_serves_each_request_once():
    outcome = execute(*launcher(DEFAULT), *launcher(DEFAULT), program("amounts"), "each_kind")
    assert (outcome.status, outcome.served) == (0, EACH_KIND)


def test_an_existing_preload_stays_first():
    outcome = run("--", "printenv", "LD_PRELOAD", LD_PRELOAD="libm.so.6")
    assert outcome.stdout == f"libm.so.6:{library()}\n"


def test_the_library_can_be_preloaded_by_hand():
    variables = {"LD_PRELOAD": str(library()), "STRATAPOOL_REPORT": "1", "STRATAPOOL_NO_WAIT": "1"}
    outcome = execute(program("frees"), "device_in_use", **variables)
    assert outcome.status == 0 and outcome.served.device > 0


def test_a_program_that_never_uses_cuda_is_left_alone():
    script = """
import ctypes, json, os
maps = open("/proc/self/maps").read()
print(json.dumps([len(os.listdir("/proc/self/task")), "libcuda" in maps]))
"""
    outcome = execute(*launcher(DEFAULT), sys.executable, "-c", script)
    assert (outcome.status, json.loads(outcome.stdout), outcome.stderr) == (0, [1, False], "")


@pytest.mark.parametrize(
    "flags",
    [
        ["--no-such-flag"],
        ["--device-limit", "plenty"],
        ["--device-limit", ""],
        ["--pinned-limit", "-1GiB"],
        ["--wait-at-limit", "5"],
        ["--slack", "-1"],
        ["--release-after", "soon"],
        ["--heap-mode", "heaps"],
    ],
    ids=" ".join,
)
def test_a_bad_flag_is_named_before_anything_starts(flags):
    outcome = run(*flags, "--", "echo", "started")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert flags[0] in outcome.stderr


def test_a_bad_variable_is_named_before_anything_starts():
    outcome = run("--", "echo", "started", STRATAPOOL_DEVICE_LIMIT="plenty")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "STRATAPOOL_DEVICE_LIMIT" in outcome.stderr


def test_a_trace_that_cannot_be_written_is_named_before_anything_starts(tmp_path):
    outcome = run("--trace", tmp_path / "missing" / "trace.csv", "--", "echo", "started")
    assert outcome.status != 0 and outcome.stdout == "" and "trace.csv" in outcome.stderr


def test_a_program_that_cannot_start_is_named(tmp_path):
    assert run().status == 2
    missing = run("--", "no-such-program")
    assert missing.status == 127 and "no-such-program" in missing.stderr
    (tmp_path / "text").touch()
    assert run("--", tmp_path / "text").status == 126


def test_it_works_from_a_folder_with_a_space_and_through_a_link(tmp_path):
    folder = tmp_path / "my tools"
    folder.mkdir()
    (tmp_path / "link").symlink_to(shutil.copy(command(), folder))
    words = [tmp_path / "link", "run", "--report", "--", program("amounts"), "each_kind"]
    alone = execute(*words)
    assert alone.status != 0 and "stratapool-preload" in alone.stderr

    shutil.copy(library(), folder)
    outcome = execute(*words)
    assert (outcome.status, outcome.served) == (0, EACH_KIND)
