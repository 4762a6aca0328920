"""A job's shell command as Snakemake would run it, where that is certain without a Snakemake on the node."""

import dis
import functools
import os
import re
import string
from typing import Any

from snakemake.io import is_callable
from snakemake.shell import shell
from snakemake_interface_executor_plugins.settings import DeploymentMethod

from snakemake_executor_plugin_hpcfarm.tasks import CondaEnv, Shell

_MAX_BYTES = 48_000
"""Snakemake moves a command into a file at 64 kB, and conda's activation adds to it."""

_HIDDEN_BY_CONDA = ("R_LIBS", "PYTHONPATH", "PERLLIB", "PERL5LIB")
_SAME_ANYWHERE = {"input", "output", "log", "wildcards", "threads", "rule"}
_MERE_CALL = ("RESUME", "NOP", "LOAD_", "CALL_KW", "POP_TOP", "RETURN_VALUE")


class Commands:
    """Its `doubt`s are phrased to follow "it", the rule."""

    def __init__(self, workflow: Any) -> None:
        self._workflow, self._cwd = workflow, os.getcwd()
        self._methods = workflow.deployment_settings.deployment_method
        self._rule_doubts: dict[str, str] = {}

    def doubt(self, job: Any) -> str:
        """Why the job's command may not be run directly; empty if it may."""
        if job.rule.name not in self._rule_doubts:
            self._rule_doubts[job.rule.name] = self._rule_doubt(job.rule) or _text_doubt(job.rule)
        if doubt := self._rule_doubts[job.rule.name]:
            return doubt
        if job.container_img:
            return "runs in a container"
        if any(file.is_storage for files in (job.input, job.output, job.log) for file in files):
            return "has files in storage"
        if any(file.flags.get(flag) for file in job.output for flag in ("update", "pipe", "service")):
            return "has an update, pipe or service output"
        return ""

    def render(self, job: Any) -> Shell | None:
        """None if the command is too long to be an argument."""
        # Snakemake asks for the command four more times, and formatting it is its dearest step.
        job.format_wildcards = functools.cache(functools.partial(type(job).format_wildcards, job))
        executable = job.resources.get("shell_exec") or shell.get_executable()
        command = " ".join(
            (shell._get_process_prefix(executable), job.shellcmd, shell._process_suffix)
        ).strip()
        if job.env_modules and DeploymentMethod.ENV_MODULES in self._methods:
            command = job.env_modules.shellcmd(command)
        if len(os.fsencode(command)) > _MAX_BYTES:
            return None
        to_remove = {str.__str__(file): bool(file.is_directory) for file in (*job.output, *job.log)}
        tmpdir = _tmpdir(job.rule) or ""
        executable = executable or "/bin/sh"
        return Shell(command, executable, self._cwd, job.threads, tmpdir, self.conda(job), to_remove)

    def conda(self, job: Any) -> CondaEnv | None:
        if DeploymentMethod.CONDA not in self._methods or not job.conda_env or job.container_img:
            return None
        hidden = _HIDDEN_BY_CONDA if shell.conda_block_conflicting_envvars else ()
        return CondaEnv(str(self._workflow.conda_base_path), str(job.conda_env.address), self._cwd, hidden)

    def _rule_doubt(self, rule: Any) -> str:
        if not rule.is_shell:
            return "has no shell command"
        if rule.shadow_depth or rule.benchmark:
            return "has a shadow or a benchmark"
        if self._workflow.workflow_settings.cache is not None and rule.cache and rule.cache.output:
            return "is cached"
        if _tmpdir(rule) is None or not all(_is_fixed(rule, name) for name in ("_cores", "shell_exec")):
            return "computes its threads, tmpdir or shell_exec"
        return ""


def _text_doubt(rule: Any) -> str:
    """The directive is evaluated when the rule is defined, for `job.shellcmd`, and again when it runs."""
    code, names = rule.run_func.__code__, rule.run_func.__globals__
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    if (
        code.co_names != ("shell",)
        or code.co_freevars
        or texts != [rule.shellcmd]
        or not all(step.opname.startswith(_MERE_CALL) for step in dis.get_instructions(code))
        or names["shell"] is not shell
    ):
        return "builds its command when it runs"
    for _, field, spec, _ in string.Formatter().parse(rule.shellcmd):
        if field is not None and ("{" in (spec or "") or not _is_same_anywhere(rule, field)):
            return f"uses {{{field}}}, which may differ on the node"
    return ""


def _is_same_anywhere(rule: Any, field: str) -> bool:
    root, name, *_ = [*re.split(r"[.\[\]]", field), ""]
    if root == "params":
        used = [getattr(rule.params, name)] if name in dict(rule.params.items()) else rule.params
        return not any(is_callable(param) for param in used)
    if root == "resources":
        name = re.sub(r"^(mem|disk)(_mib)?$", r"\1_mb", name)
        return name != "tmpdir" and name in rule.resources and _is_fixed(rule, name)
    if root == "config":
        return rule.run_func.__globals__.get("config") is rule.workflow.globals["config"]
    return root in _SAME_ANYWHERE


def _is_fixed(rule: Any, name: str) -> bool:
    """Whether the resource is absent, a constant, or a profile's expression that ignores the host."""
    if name not in rule.resources or not rule.resources[name].is_evaluable():
        return True
    text = rule.resources[name].raw
    return text is not None and not re.search(r"[$~]|shutil|system_tmpdir|import|open|exists", str(text))


def _tmpdir(rule: Any) -> str | None:
    """The value of `Shell.tmpdir`; None if only Snakemake on the node can tell."""
    if "tmpdir" not in rule.resources:
        return None
    resource = rule.resources["tmpdir"]
    if not resource.is_evaluable():
        return str(resource.value).replace("$", "$$") if resource.value else None
    if resource.raw == "system_tmpdir":
        return ""
    path = re.fullmatch(r"""(['"]?)((?:/|\$(?=\{?\w))(?:[\w/.-]|\$?\{\w+\}|\$\w)*)\1""", str(resource.raw))
    return path[2] if path else None
