from snapfs.restore.criu.protobuf import Message, encode


def test_an_edit_keeps_repeated_and_fixed_fields():
    fixed = bytes([4 << 3 | 1, *range(8), 5 << 3 | 5, *range(4)])
    kept = encode({1: 300}) + encode({1: 7}) + fixed
    message = Message(encode({2: b"old"}) + kept + encode({3: 1}) + encode({3: 2, 6: 0}))
    edited = message.edited({2: b"new", 3: [8, 9], 6: None})
    assert edited == kept + encode({2: b"new", 3: 8}) + encode({3: 9})
