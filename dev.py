"""Run the demonstration, tests, linters or API reference generator in a managed virtual environment.

python3 dev.py demo
python3 dev.py test [PYTEST ARGUMENTS]
python3 dev.py lint
python3 dev.py docs
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# For each job, the extras that it needs and the modules that it runs.
JOBS = {
    "demo": ("", [["jaxmarkov", "fit", "examples/clinic.toml"], ["jaxmarkov", "study", "davis"]]),
    "test": ("[test,lint]", [["pytest", "-q", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]]),
    "lint": ("[test,lint]", [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"]]),
    "docs": ("", [["docs.generate_api"]]),
}
# Most tests spend their time compiling. These flags halve that, and make kernels several times slower.
# An empty XLA_FLAGS selects the users' compiler settings, as .ci/run does for tests marked `optimized`.
FAST_COMPILATION_FLAGS = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter=true",
)


def run_command(*command):
    if code := subprocess.call(command, cwd=ROOT):
        sys.exit(code)


def install_project(extras):
    """Install the project, unless a stamp file matches pyproject.toml, `ROOT` and `extras`."""
    fingerprint = (ROOT / "pyproject.toml").read_bytes() + f"{ROOT}{extras}".encode()
    stamp = ENVIRONMENT / f"installed-{hashlib.sha256(fingerprint).hexdigest()[:16]}"
    if not stamp.exists():
        print(f"Installing into {ENVIRONMENT} ...", flush=True)
        run_command(sys.executable, "-m", "venv", ENVIRONMENT)
        run_command(
            PYTHON,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--editable",
            f".{extras}",
        )
        stamp.touch()


def main(job=None, *arguments):
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit("jaxmarkov needs Python 3.14 or later.")
    if job not in JOBS:
        sys.exit(__doc__)
    extras, modules = JOBS[job]
    install_project(extras)
    if job == "test":
        os.environ.setdefault("XLA_FLAGS", " ".join(FAST_COMPILATION_FLAGS))
    for module in modules:
        run_command(PYTHON, "-m", *module, *(arguments if job == "test" else ()))


if __name__ == "__main__":
    main(*sys.argv[1:])
