"""The child process that runs auto-round. Its working folder holds `job.json` and `source`."""

import gc
import json
from pathlib import Path


def main() -> None:
    import torch
    from auto_round import AutoRound

    gc.freeze()  # auto-round collects after every layer, and need not walk the imports each time.
    job = json.loads(Path("job.json").read_text())
    samples = [torch.tensor([tokens]) for tokens in job.pop("samples")]
    # auto-round takes a list of batches as they are, and fetches a data set if it is given none.
    rounder = AutoRound(
        str(Path("source").absolute()),
        dataset=samples,
        trust_remote_code=False,
        enable_torch_compile=False,
        **job,
    )
    _, folders = rounder.quantize_and_save("export", format="auto_round")
    # It chooses a name of its own under the one that it was given.
    Path(folders if isinstance(folders, str) else folders[0]).rename("result")


if __name__ == "__main__":
    main()
