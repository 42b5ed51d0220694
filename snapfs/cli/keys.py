"""init, key and sign."""

import argparse

from snapfs.cli import output
from snapfs.cli.command import Commands, client


def register(commands: Commands) -> None:
    commands.add(
        "init",
        _init,
        "start a new store, encrypted if key_file or key_command is set",
        "SNAPFS_KEY_FILE=store.key snapfs init --store s3://bucket/models",
    )

    commands.add_group("key", "manage the keys of an encrypted store", "snapfs key new store.key")
    parser = commands.add("key new", _new, "make a key", "snapfs key new store.key")
    parser.add_argument("file", metavar="FILE", help="the new file to save it in")
    parser = commands.add(
        "key add", _add, "let another key open the store", "snapfs key add workers.key"
    )
    parser.add_argument("file", metavar="FILE", help="a file from `snapfs key new`")
    commands.add("key list", _list, "list the keys that open the store", "snapfs key list")
    parser = commands.add(
        "key remove",
        _remove,
        "keep a key from opening the store",
        "snapfs key remove 5d41402abc4b2a76",
    )
    parser.add_argument("id", metavar="ID", help="as `snapfs key list` shows it")

    parser = commands.add("sign", _sign, "sign a ref with signing_key", "snapfs sign model:v2")
    parser.add_argument(
        "ref", metavar="REF", help="name, name:tag, or name:tag@id to sign only if it names that id"
    )


def _init(args: argparse.Namespace) -> None:
    done = client(args).init()
    if done["encrypted"]:
        line = f"{done['store']} is encrypted, and the key {done['key']} opens it"
    else:
        line = f"{done['store']} stays plain, because neither key_file nor key_command is set"
    output.result(args, done, line)


def _new(args: argparse.Namespace) -> None:
    done = client(args).key_new(args.file)
    line = f"saved the key {done['id']} in {done['file']}. Back it up: nothing can recover it."
    output.result(args, done, line)


def _add(args: argparse.Namespace) -> None:
    done = client(args).key_add(args.file)
    line = "added the key {}" if done["added"] else "the key {} already opens the store"
    output.result(args, done, line.format(done["id"]))


def _list(args: argparse.Namespace) -> None:
    found = client(args).key_list()
    rows = [(k["id"], k["created"] or "damaged", "yes" if k["current"] else "no") for k in found]
    output.table(args, found, ("ID", "ADDED", "IN USE HERE"), rows)


def _remove(args: argparse.Namespace) -> None:
    done = client(args).key_remove(args.id)
    output.result(args, done, f"removed the key {done['id']}")


def _sign(args: argparse.Namespace) -> None:
    done = client(args).sign(args.ref)
    output.result(args, done, f"{done['ref']} {done['id']}: signed by {done['signer']}")
