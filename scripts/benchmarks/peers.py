"""Each peer lives in its own virtual environment, on the same torch as trainkit."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import process

TORCH = "torch==2.13.0"


@dataclass(frozen=True)
class Peer:
    name: str
    requirements: tuple[str, ...]

    def program(self, peers: Path, name: str) -> Path:
        return peers / self.name / "bin" / name

    def is_installed(self, peers: Path) -> bool:
        python = self.program(peers, "python")
        if not python.exists() or not self.program(peers, "pip").exists():
            return False
        listing = process.measure([python, "-m", "pip", "list", "--format=freeze"]).log
        # A build tag, as in 2.13.0+cpu, still meets a pin.
        pins = {line.partition("+")[0].lower() for line in listing.splitlines()}
        names = {pin.partition("==")[0] for pin in pins}
        return {TORCH, *self.requirements} <= pins | names

    def install(self, peers: Path) -> None:
        """Make the peer's environment under `peers`, unless it is complete already."""
        if self.is_installed(peers):
            return
        print(f"Installing {self.name} in {peers / self.name}", file=sys.stderr)
        process.measure([sys.executable, "-m", "venv", peers / self.name])
        pip_install = (self.program(peers, "python"), "-m", "pip", "install")
        process.measure([*pip_install, TORCH])
        # Naming torch again keeps a dependency from replacing it.
        process.measure([*pip_install, TORCH, *self.requirements])


# eole imports the last three without declaring them.
EOLE = Peer("eole", ("eole==0.6.4", "aiohttp", "pandas", "requests"))
MERGEKIT = Peer("mergekit", ("mergekit==0.1.5",))
PEFT = Peer("peft", ("peft==0.22.0", "transformers==5.27.1", "accelerate"))
TRL = Peer("trl", ("trl==1.20.0", "peft==0.22.0", "transformers==5.27.1"))
LLM_COMPRESSOR = Peer("llm-compressor", ("llmcompressor==0.15.0",))
AUTO_ROUND = Peer("auto-round", ("auto-round==0.16.1",))
