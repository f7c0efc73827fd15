"""Downloads the text into $TRAINKIT_DATA/shakespeare (by default data/shakespeare), unless it is there."""

import os
import sys
from pathlib import Path
from urllib.request import urlopen

SOURCE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare"


def main() -> None:
    target = Path(os.environ.get("TRAINKIT_DATA") or "data", "shakespeare", "input.txt")
    if not any(target.parent.glob("input.txt*")):
        try:
            with urlopen(f"{SOURCE}/input.txt", timeout=60) as response:
                text = response.read()
        except OSError as error:
            sys.exit(f"cannot download {SOURCE}/input.txt: {error}")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(text)
    print(f"The text is in {target.parent}")


if __name__ == "__main__":
    main()
