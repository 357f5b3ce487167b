"""The releases of PyTorch and IREE that explorer is tested with. It uses the internals of both."""

import importlib.metadata
import warnings

SUPPORTED = {
    "torch": ("2.13", "2.14"),
    "iree-base-compiler": ("3.14",),
    "iree-base-runtime": ("3.14",),
}


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_supported(package: str) -> bool:
    return ".".join((installed(package) or "").split(".")[:2]) in SUPPORTED[package]


def complaint(package: str) -> str:
    found = installed(package)
    return (
        f"explorer supports {package} {' and '.join(SUPPORTED[package])}, and "
        f"{found or 'none'} is installed"
    )


def remedy(package: str) -> str:
    return f'pip install "{package}=={SUPPORTED[package][-1]}.*"'  # Windows knows only these quotes


def warn_if_unsupported() -> None:
    for package in SUPPORTED:
        if not is_supported(package):
            warnings.warn(
                f"{complaint(package)}, so it may fail or give wrong results. "
                f"To fix this: {remedy(package)}",
                stacklevel=3,
            )
