"""Where conf/ is and what it offers, without the cost of importing Hydra."""

from pathlib import Path

GROUPS = ("dataset", "model", "pool", "split", "experiment")


def conf_folder() -> Path:
    """Inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "conf" if (package / "conf" / "config.yaml").is_file() else package.parent / "conf"


def choices(group: str, user_folder: Path | None = None) -> list[str]:
    folders = [conf_folder(), *([user_folder] if user_folder else [])]
    return sorted({file.stem for folder in folders for file in (folder / group).glob("*.yaml")})
