import dataclasses
import re
import subprocess
import sys
from pathlib import Path

from snakemake.cli import get_argument_parser
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from farmcore import Settings
from snakemake_executor_plugin_hpcfarm.flags import farm_arguments

MANUAL = Path(__file__).parents[2] / "docs/snakemake.md"


def settings_from(parser, *words):
    flags = ExecutorPluginRegistry().get_plugin("hpcfarm").get_settings(parser.parse_args(words))
    return Settings(**farm_arguments(flags))


def test_every_setting_is_a_flag_that_is_unset_by_default():
    parser = get_argument_parser()
    text = parser.format_help()
    assert all(f"--hpcfarm-{item.name.replace('_', '-')} " in text for item in dataclasses.fields(Settings))
    assert settings_from(parser) == Settings()


def test_the_manuals_profile_with_flags_over_it(tmp_path):
    profile = re.search(r"```yaml\n(.*?) *```", MANUAL.read_text(), re.DOTALL)[1]
    (tmp_path / "config.yaml").write_text(profile + "   hpcfarm-directives: |\n     --qos=a\n     --nice=2")
    words = "--hpcfarm-cores", "4", "--hpcfarm-ssh-options=-p 22", "--hpcfarm-env", "A=1", "B=x y"
    assert settings_from(get_argument_parser([str(tmp_path)]), *words) == Settings(
        max_jobs=20,
        cores=4,
        memory="32GB",
        walltime="4h",
        setup=["module load samtools"],
        directives=["--qos=a", "--nice=2"],
        ssh_options=["-p", "22"],
        env={"A": "1", "B": "x y"},
    )


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_a_start_that_does_not_use_the_plugin_imports_no_farm():
    modules = set(python("import sys, snakemake.cli; print(*sys.modules)").stdout.split())
    assert "snakemake_executor_plugin_hpcfarm" in modules
    assert not {"zmq", "cloudpickle", "msgspec", "cryptography", "rich", "farmcore.farm"} & modules


def test_without_snakemake_the_import_names_the_extra():
    hide = "import sys; sys.modules['snakemake_interface_executor_plugins'] = None"
    run = python(f"{hide}; import snakemake_executor_plugin_hpcfarm")
    assert "pip install 'hpcfarm[snakemake]'" in run.stderr
