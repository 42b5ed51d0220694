"""The format's limits. Writers refuse input past them, and readers refuse objects past them."""

NAME = 255  # Bytes in one name, as on every Linux filesystem.
PATH = 4095  # Bytes in a path or a link's target, which also bounds the depth.
ENTRIES = 1 << 32  # Entries in one snapshot. Mounts number inodes by position.
FILE = (1 << 63) - 1
XATTRS = 1 << 20  # Bytes in all extended attributes of one entry.
CHUNK = 4 << 20  # Plain bytes in a chunk. File data stops at 1 MiB; metadata blocks may be larger.
CIPHER_OVERHEAD = 28  # Bytes that encryption adds to a chunk: a nonce and a tag.
LEVELS = 16  # Levels of metadata blocks in one table. Real tables have three at most.
DESCRIPTION = 16 << 20
RECORD = 64 << 20  # Bytes in any record, including a pack's list of contents.
