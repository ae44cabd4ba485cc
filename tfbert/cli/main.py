"""Where the `tfbert` command begins. It imports next to nothing, as the process may be about to start again."""

import os
import sys
from typing import NoReturn

HUGE_PAGES = "glibc.malloc.hugetlb=1"


def main(arguments: list[str] | None = None) -> NoReturn:
    if arguments is None and sys.argv[1:2] in (["pretrain"], ["finetune"]):
        restart_with_huge_pages()
    from tfbert.cli.root import run

    run(arguments)


def restart_with_huge_pages() -> None:
    """Replaces this process with the same command, in which malloc asks Linux for huge pages.

    XLA's products take scratch memory from malloc in every step, and would pay for it page by page. glibc reads its
    settings only as a process starts. Setting GLIBC_TUNABLES yourself, even to nothing, leaves the process as it is.
    """
    main = sys.modules["__main__"]
    is_ours = os.path.basename(sys.argv[0]) == "tfbert" or getattr(main.__spec__, "name", "") == "tfbert.__main__"
    settings = {"GLIBC_TUNABLES": HUGE_PAGES, "TFBERT_RESTARTED": "1"}  # glibc hides its own from a privileged Python.
    if sys.platform == "linux" and is_ours and not settings.keys() & os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | settings)
