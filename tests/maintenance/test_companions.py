import pytest

from snapfs import NotFoundError
from tests.maintenance.served import IMAGE, KEY, OTHER_KEY, container, process, refs, store
from tests.snapshots import write
from tests.stores.kinds import on_both_kinds

encrypted = on_both_kinds()


@pytest.mark.parametrize("tag", ["latest", "v-1" * 42], ids=["short", "long"])
def test_rm_takes_the_companions_and_no_tag_that_only_looks_like_one(client, objects, tag):
    ref, stem = f"model:{tag}", f"model:{tag[:115]}"
    process(ref, b"1")
    process(ref, b"2", is_from_another_system=True)
    process(ref, b"3", OTHER_KEY)
    made = refs(client)
    assert set(made) == {ref, f"{stem}-{KEY[:12]}", f"{stem}-{KEY[:10]}-1"}
    for suffix in ("v2", "0123456789ab", "0123456789-1"):
        client.tag(ref, f"{stem}-{suffix}")
    write(f"{stem}-{OTHER_KEY[:12]}", {"f": b"files"})
    write(f"{stem}-rootfs", {"f": b"an image that it never ran in"}, IMAGE)
    process("model:latest-gpu", b"4")
    process("model:latest-gpu", b"5", OTHER_KEY)
    others = [each for each in refs(client) if each not in made]

    assert client.rm(ref, companions=True) == {"refs": made}
    assert refs(client) == others


def test_a_plain_rm_names_the_companions_and_a_second_one_frees_their_data(client, objects, caplog):
    container("web", b"memory", write("web", {"f": b"image"}, IMAGE)["id"])
    left = [f"web:latest-{KEY[:12]}", "web:latest-rootfs"]
    assert client.rm("web") == {"refs": ["web:latest"]}
    assert f"{', '.join(left)}. `snapfs rm --companions web:latest`" in caplog.text
    assert client.rm("web", companions=True) == {"refs": left}
    with pytest.raises(NotFoundError, match="there is no ref web:latest"):
        client.rm("web", companions=True)
    objects.age()
    client.gc()
    assert not objects("packs")


def test_rm_by_id_takes_each_tag_once(client):
    id = container("web", b"memory", write("web", {"f": b"image"}, IMAGE)["id"])
    made = refs(client)
    assert client.rm(f"web@{id}", companions=True) == {"refs": made}


def test_the_last_name_of_an_image_stays_while_another_refs_container_needs_it(client, caplog):
    image = write("web", {"f": b"image"}, IMAGE)["id"]
    container("web", b"memory", image)
    client.tag("web", "prod")
    assert client.rm("web", companions=True) == {"refs": ["web:latest", f"web:latest-{KEY[:12]}"]}
    assert "web:latest-rootfs stays, because the cold starts of prod:latest need" in caplog.text
    assert refs(client) == ["prod:latest", "web:latest-rootfs"]

    client.tag("web:latest-rootfs", "prod:latest-rootfs")
    client.rm("web:latest-rootfs")
    assert client.rm("prod", companions=True) == {"refs": ["prod:latest", "prod:latest-rootfs"]}


def test_an_image_that_is_removed_by_its_id_is_not_said_to_stay(client, caplog):
    container("web", b"memory", image := store("web", b"image", IMAGE))
    client.tag("web", "prod")
    client.tag("web:latest-rootfs", "web")
    assert "web:latest-rootfs" in client.rm(f"web@{image}", companions=True)["refs"]
    assert "stays" not in caplog.text


def test_a_needed_image_that_has_another_name_loses_its_companion_tag(client):
    container("web", b"memory", write("web", {"f": b"image"}, IMAGE)["id"])
    client.tag("web", "prod")
    client.tag("web:latest-rootfs", "base")
    client.rm("web", companions=True)
    assert refs(client) == ["base:latest", "prod:latest"]
