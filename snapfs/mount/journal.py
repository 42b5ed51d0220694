"""The only state that a mount's server passes to its successor: what each tree number means."""

import os


class Journal:
    """Labels, numbered in the order of first use, in a file that outlives any one server."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        text = os.pread(fd, os.fstat(fd).st_size, 0).decode()
        *labels, cut_short = text.split("\n")
        self._size = len(text) - len(cut_short)
        self._labels = ["", *labels]
        self._numbers = {label: number for number, label in enumerate(self._labels)}

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, number: int) -> str:
        return self._labels[number]

    def __contains__(self, label: str) -> bool:
        return label in self._numbers

    def number(self, label: str) -> int:
        """Return a label's number. A new label is written to the file before the kernel sees it."""
        if label not in self._numbers:
            self._size += os.pwrite(self._fd, f"{label}\n".encode(), self._size)
            self._numbers[label] = len(self._labels)
            self._labels.append(label)
        return self._numbers[label]
