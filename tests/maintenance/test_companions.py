import pytest

from snapfs import NotFoundError
from tests.maintenance.served import IMAGE, KEY, OTHER_KEY, container, process, refs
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
