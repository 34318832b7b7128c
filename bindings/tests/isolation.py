"""The library's state is global, and so is a framework's allocator: tests get a process each."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import stratapool

BINDINGS = Path(__file__).resolve().parents[1]
MIB = 1 << 20


def run(function: Callable, *arguments, **env: str) -> subprocess.CompletedProcess:
    """Call a module's function in a new process, which must end well and without warnings."""
    module, name = function.__module__, function.__name__
    # pytest rewrites the module, so that a failed assertion shows its values.
    script = f"""
import sys, _pytest.assertion.rewrite as rewrite, ast, types
sys.path[:0] = {sys.path!r}
path = {sys.modules[module].__file__!r}
source = open(path, "rb").read()
tree = ast.parse(source)
rewrite.rewrite_asserts(tree, source)
sys.modules[{module!r}] = module = types.ModuleType({module!r})
module.__file__ = path
exec(compile(tree, path, "exec"), vars(module))
getattr(module.{name}, "body", module.{name})(*{arguments!r})
"""
    own = {name: value for name, value in os.environ.items() if not name.startswith("STRATAPOOL_")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=own | env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    warnings = ("Exception ignored", "stratapool:", "sim-driver:")
    assert not any(warning in done.stderr for warning in warnings), done.stderr
    return done


def isolated(**env: str) -> Callable:
    """Make a test run in a process of its own, with these variables."""

    def decorate(body: Callable) -> Callable:
        def test() -> None:
            run(body, **env)

        test.body = body
        return test

    return decorate


def build(compiler: str, source: Path, output: Path, *options: str) -> Path:
    """Compile one file against `cuda.h` and the installed package's library."""
    home = stratapool.library_dir()
    cuda = os.environ.get("CUDA_INCLUDE", "/usr/local/cuda/include")
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{home}", "-isystem", cuda]
    paths = [f"-L{home}", f"-Wl,-rpath,{home}"]
    subprocess.run([compiler, *strict, source, *paths, *options, "-o", output], check=True)
    return output
