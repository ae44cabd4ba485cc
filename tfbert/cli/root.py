"""All commands of `tfbert`, and how a failure of one reaches the user."""

import os
import sys
import time
from typing import NoReturn

import click
from click import shell_completion

from tfbert import console
from tfbert.cli import inference, kubernetes, search, serving, slurm, tools, training
from tfbert.cli.options import complete_paths
from tfbert.commands import process
from tfbert.distributed.launcher import launched_rank
from tfbert.errors import Stopped, TfbertError, UserError, explain
from tfbert.version import __version__

_WAIT_FOR_RANK_ZERO = 5  # Seconds.


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script with which a shell completes commands, flags and paths.

    \b
    eval "$(tfbert completion bash)"    # in ~/.bashrc; likewise for zsh
    tfbert completion fish > ~/.config/fish/completions/tfbert.fish
    """
    completer = shell_completion.get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "tfbert", "_TFBERT_COMPLETE").source())


@click.group(
    commands=[
        *(tools.demo, tools.doctor, tools.install_horovod, kubernetes.k8s, slurm.slurm),
        *(tools.vocab, tools.tokenize, tools.report, completion),
        *(inference.evaluate, inference.predict, inference.export, inference.score),
        *(search.index, search.search, search.mine),
        *(serving.serve, serving.sync),
        *(inference.compare, inference.select),
        *(training.pretrain, training.prepare, training.buckets, training.finetune, training.show_recipes),
        training.inspect_files,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, prog_name="tfbert")
def cli() -> None:
    """Pre-train, fine-tune and serve BERT with Keras 3, TensorFlow and Horovod.

    MODEL is a Hugging Face name, a model folder or a run folder. For several workers, put `horovodrun -np N` first.

    \b
    tfbert demo
    tfbert pretrain --init-from google-bert/bert-base-uncased --train texts/ --output runs/mine
    tfbert finetune classify --init-from runs/mine --train train.csv --eval dev.csv --output runs/topics
    tfbert report runs/mine runs/topics --output report.html
    tfbert export runs/topics --output serving/topics
    tfbert serve serving/topics
    """


complete_paths(cli)


def run(arguments: list[str] | None) -> NoReturn:
    """Runs a command, and exits. None stands for the process's own arguments."""
    process.prepare_for_tensorflow(process.OPTIONAL_FOR_KERAS if arguments is None else ())
    console.show_messages(launched_rank() == 0)
    try:
        given = sys.argv[1:] if arguments is None else arguments  # --workers repeats them.
        sys.exit(cli.main(arguments, "tfbert", standalone_mode=False, obj=given) or 0)
    except process.WorkersEnded as ended:
        sys.exit(ended.exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(UserError(error.format_message()))
    except click.Abort:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except (TfbertError, OSError) as error:
        _fail(explain(error))


def _fail(error: TfbertError) -> NoReturn:
    """Prints one message for the whole job."""
    if launched_rank() != 0:
        # Rank 0 has most likely failed too. The launcher ends this process as soon as rank 0 has spoken and left.
        time.sleep(_WAIT_FOR_RANK_ZERO)
        if error.on_all_ranks:
            sys.exit(error.exit_code)
    if os.environ.get("TFBERT_TRACEBACK"):
        raise error
    console.tell(str(error) if isinstance(error, Stopped) else f"Error: {error}")
    sys.exit(error.exit_code)
