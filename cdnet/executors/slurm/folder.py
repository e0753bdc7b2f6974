"""The folder of the jobs' scripts and logs.

submitit hands a job its call as a pickle in there, so whoever could write there could run code as this user.
That is why it is not in the store, which a lab often shares.
"""

import grp
import os
import pwd
import re
import stat
from contextlib import suppress
from pathlib import Path

from cdnet.config.slurm import SlurmSettings
from cdnet.errors import Refusal
from cdnet.store.uris import is_bucket

_SPECIAL = re.compile(r"""[%'"\\]""")
"""sbatch gives these a meaning in a log's path."""


def private_folder(settings: SlurmSettings) -> Path:
    """Makes `slurm.folder` if need be, and refuses one that others could write to or replace."""
    folder = Path(settings.folder).expanduser().resolve()
    if is_bucket(settings.folder) or _SPECIAL.search(str(folder)) or not str(folder).isprintable():
        raise Refusal(
            f"slurm.folder cannot be {settings.folder!r}. Give a folder that the nodes see, with no %, quote, "
            "backslash or line break in its full path."
        )
    home = Path.home().resolve()
    for path in reversed((folder, *folder.parents)):
        if not path.exists():
            path.mkdir(mode=0o700, exist_ok=True)
        # As for SSH's keys, the folders above the home folder are the administrator's concern.
        if (path == folder or path not in home.parents) and _is_open_to_others(path, is_parent=path != folder):
            raise Refusal(
                f"Other users can change {path}, and so could make your jobs in {folder} run their code. "
                "Set slurm.folder to a folder of your own, or take their right away with `chmod go-w`."
            )
    return folder


def _is_open_to_others(path: Path, is_parent: bool) -> bool:
    status = path.stat()
    if status.st_uid not in (os.getuid(), 0):
        return True
    if is_parent and status.st_mode & stat.S_ISVTX:  # In such a folder, as in /tmp, nobody can replace another's files.
        return False
    is_open_to_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(status.st_mode & stat.S_IWOTH or is_open_to_group)


def _is_own_group(group_id: int) -> bool:
    """Many systems give each user a group of the same name, with nobody else in it."""
    with suppress(KeyError):
        user, group = pwd.getpwuid(os.getuid()).pw_name, grp.getgrgid(group_id)
        return group.gr_name == user and set(group.gr_mem) <= {user}
    return False
