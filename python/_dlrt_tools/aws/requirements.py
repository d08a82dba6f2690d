"""A job's own packages, in an environment on top of the worker's. It runs as a program, in the
job's folder: python -m _dlrt_tools.aws.requirements ENVIRONMENT"""

import importlib.metadata
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PINS = "installed.txt"
"""In the environment. Later attempts are given the first's, so that they get the same versions."""


def pip_arguments(folder: Path) -> list[str]:
    if (folder / "requirements.txt").is_file():
        return ["--requirement", "requirements.txt"]
    project = folder / "pyproject.toml"
    settings = tomllib.loads(project.read_text("utf-8-sig")) if project.is_file() else {}
    if "build-system" in settings or (folder / "setup.py").is_file():
        return ["--editable", "."]
    if "dependencies" in settings.get("tool", {}).get("poetry", {}):
        raise ValueError("pip cannot read Poetry's dependencies. Export them to requirements.txt.")
    return list(settings.get("project", {}).get("dependencies", []))


def packages_in(environment: Path) -> str:
    return sysconfig.get_path("purelib", "posix_prefix", {"base": str(environment)})


def install(environment: Path) -> int:
    venv.create(environment, symlinks=True)
    # Not --system-site-packages: the worker's own Python is a virtual environment already.
    inherited = "".join(
        f"import site; site.addsitedir({each!r})\n" for each in site.getsitepackages()
    )
    Path(packages_in(environment), "worker.pth").write_text(inherited)
    torch, pins = environment / "torch.txt", environment / PINS
    torch.write_text(f"torch=={importlib.metadata.version('torch')}\n")
    pins.touch()
    command = [f"{environment}/bin/python", "-m", "pip", "install", "--disable-pip-version-check"]
    options = ["--no-input", "--progress-bar=off", f"--constraint={torch}", f"--constraint={pins}"]
    if code := subprocess.call([*command, *options, *pip_arguments(Path())]):
        print(
            "dlrt: cannot install the job's requirements. pip says why above. They can name only "
            f"files that were sent, and must accept the worker's {torch.read_text().strip()}."
        )
        return code
    found = importlib.metadata.distributions(path=[packages_in(environment)])
    from_index = (each for each in found if each.read_text("direct_url.json") is None)
    pins.write_text("".join(sorted(f"{each.name}=={each.version}\n" for each in from_index)))
    return 0


if __name__ == "__main__":
    sys.exit(install(Path(sys.argv[1])))
