"""`bert-hf push`: upload a trained model or an export to the Hub."""

from bert_hf.arguments import PushArguments
from bert_hf.errors import InputError
from bert_hf.hub.push import push as push_folder


def push(arguments: PushArguments) -> None:
    if not arguments.model_name_or_path:
        raise InputError("Name the trained model's folder with --model_name_or_path.")
    url = push_folder(
        arguments.model_name_or_path,
        arguments.hub_model_id,
        token=arguments.hub_token,
        private=arguments.hub_private_repo,
        revision=arguments.hub_revision,
        overwrite=arguments.overwrite,
    )
    print(f"Pushed to {url}")
