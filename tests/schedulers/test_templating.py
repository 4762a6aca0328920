import os

import pytest

from tests.schedulers.sites import request


@pytest.fixture
def folders(site, monkeypatch):
    """Where templates are looked for, best first."""
    paths = [site.path / "named", site.path, site.path / "user/hpcfarm", site.path / "site/hpcfarm"]
    monkeypatch.setenv("HPCFARM_TEMPLATE_PATH", str(paths[0]))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(paths[2].parent))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(paths[3].parent))
    for path in paths:
        path.mkdir(parents=True, exist_ok=True)
    return paths


def script(site, **settings):
    scheduler = site.scheduler(cores=2, memory="1GB", **settings)
    return scheduler.script(request(scheduler))


def test_the_nearest_template_of_a_name_wins(site, folders):
    for rank, folder in reversed(list(enumerate(folders))):
        (folder / "mine.j2").write_text(f"#!/bin/bash\n# rank {rank}\n{{{{ worker }}}}\n")
        assert f"# rank {rank}\n" in script(site, template="mine")
    assert "# rank 3\n" in script(site, template=folders[3] / "mine.j2")
    assert "# rank 1\n" in script(site, template="./mine.j2")


def test_templates_of_the_schedulers_name_build_on_one_another(site, folders):
    (site.path / "slurm").write_text("not a template")
    (folders[3] / "slurm.j2").write_text('{% extends "slurm" %}{% block memory %}{% endblock %}')
    (folders[2] / "slurm.j2").write_text(
        '{% extends "slurm" %}\n{% block cores %}\n#SBATCH --ntasks={{ cores }}\n{% endblock %}'
    )
    text = script(site, queue="short")
    assert "\n#SBATCH --ntasks=2\n#SBATCH --partition=short\n" in text
    assert "--mem" not in text
    assert "--cpus" not in text


def test_a_block_on_one_line_does_not_run_into_the_next_directive(site):
    (site.path / "mine.j2").write_text('{% extends "slurm" %}{% block cores %}#SBATCH -n 2{% endblock %}')
    assert "\n#SBATCH -n 2\n#SBATCH --mem=1024M\n" in script(site, template="mine")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n  \n" + text).encode(),
    ],
)
def test_a_template_is_read_however_it_was_saved(site, save):
    (site.path / "mine.j2").write_bytes(save("#!/bin/bash\n# café\n{{ worker }}\n"))
    assert script(site, template="mine").startswith("#!/bin/bash\n# café\nexec ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "not found. Looked for: .*mine.j2"),
        (b" \n", "is empty"),
        (b"{{ n_cores }}\n{{ worker }}", "'n_cores' is undefined. The variables are: .* cores,"),
        (b"\n{% if %}", "mine.j2, line 2"),
        (b"#!/bin/bash\nsleep 5\n", "starts no worker"),
        ("{{ worker }}".encode("utf-16"), "save it as UTF-8"),
        (
            b'{% extends "slurm" %}{% block memroy %}{% endblock %}',
            "no block 'memroy'. Did you mean 'memory'",
        ),
        (b'{% extends "slurm" %}\n#SBATCH --qos=x\n', "must be in a block"),
        (b'{% extends "slrum" %}', "'slrum' was not found"),
        (b'{% extends "./mine.j2" %}', "cannot be rendered"),
    ],
)
def test_a_bad_template_is_a_clear_error(site, content, message):
    if content:
        (site.path / "mine.j2").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        script(site, template="mine")


def test_another_users_template_in_the_working_folder_is_refused(site, monkeypatch):
    path = site.path / "slurm.j2"
    path.write_text("{{ worker }}")
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        os.chown(path, 12345, -1)
    with pytest.raises(ValueError, match="another user"):
        script(site)
