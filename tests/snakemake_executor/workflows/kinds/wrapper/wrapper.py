from pathlib import Path

job = globals()["snakemake"]
texts = [Path(name).read_text() for name in job.input]
Path(job.output[0]).write_text(f"{list(job.params)} {job.config['word']} {texts}")
