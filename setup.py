from pathlib import Path

from setuptools import find_namespace_packages, setup

ROOT = Path(__file__).parent
PACKAGES = ["certify", "denoiser", "experiments", "offline_agents"]

setup(
    name="certified-policies",
    version="0.5.0",
    description="Certify an RL policy against observation attacks, from a log alone.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_namespace_packages(
        include=[*PACKAGES, *(f"{name}.*" for name in PACKAGES)],
        exclude=["*.__pycache__", "*.trained", "*.trained.*"],
    ),
    package_data={"": ["*.pyi", "*.jinja"], "offline_agents.behaviour": ["trained/*/*"]},
    install_requires=(ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines(),
    extras_require={
        "test": ["onnxruntime", "pytest", "pytest-xdist>=3.8"],
        "lint": ["mypy", "pdoc", "ruff"],
    },
)
