"""Run the k-mer workflow on simulated reads in a temporary folder, and check its table.

python examples/snakemake/run.py                            # on this machine
HPCFARM_SCHEDULER=slurm python examples/snakemake/run.py    # on a cluster, from a folder that nodes see
"""

import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

K, N_SAMPLES, N_READS = 5, 40, 200
MOTIF = "GATTA"


def simulate(folder: Path) -> Counter[str]:
    """Write random reads that each hold the motif, and return their true k-mer counts."""
    rng, counts = random.Random(0), Counter[str]()
    folder.mkdir()
    for sample in range(N_SAMPLES):
        reads = [MOTIF.join("".join(rng.choices("ACGT", k=30)) for _ in "ab") for _ in range(N_READS)]
        (folder / f"s{sample}.fasta").write_text("".join(f">r{i}\n{read}\n" for i, read in enumerate(reads)))
        counts.update(read[i : i + K] for read in reads for i in range(len(read) - K + 1))
    return counts


def main() -> None:
    scheduler = os.environ.setdefault("HPCFARM_SCHEDULER", "local")
    # A cluster's nodes do not share /tmp.
    with tempfile.TemporaryDirectory(prefix="kmers-", dir=None if scheduler == "local" else ".") as name:
        folder = Path(name)
        expected = simulate(folder / "reads")
        snakefile = Path(__file__).resolve().with_name("Snakefile")
        command = [
            sys.executable,
            "-m",
            "snakemake",
            "--snakefile",
            str(snakefile),
            "--config",
            f"length={K}",
        ]
        command += ["--executor", "hpcfarm", "--jobs", "100", "--hpcfarm-max-jobs", "2"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr)
        rows = [line.split("\t") for line in (folder / "kmers.tsv").read_text().splitlines()]
    print(*(line for line in run.stderr.splitlines() if line.startswith("hpcfarm:")), sep="\n")
    if {kmer: int(count) for kmer, count in rows} != expected or rows[0][0] != MOTIF:
        sys.exit("The merged table differs from a direct count of the reads.")
    print(
        f"Snakemake: {expected.total():,} {K}-mers in {N_SAMPLES} samples match a direct count; "
        f"the commonest is the planted {MOTIF} ({rows[0][1]} times)."
    )


if __name__ == "__main__":
    main()
