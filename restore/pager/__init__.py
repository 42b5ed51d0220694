"""The pager, which gives restored processes their memory through userfaultfd while they run.

To follow one page fault, read these modules in order. Each calls only into those below it.

    pager        Receives the fault, and looks up its page's offset in CRIU's pages file.
    pagesfile    Widens that offset to whole chunks, and reads them with `SourceFile.read`.
    space        Copies the bytes to the addresses at which the process still lacks them.
    userfaultfd  Makes the system call, which places the pages and wakes the faulting thread.

Two modules bring in pages before they fault:

    readahead    Predicts from recent faults which pages will be touched next.
    fill         Places the working set, the predicted pages, and finally all the rest.

A process may also move, free or fork its memory while pages are missing. `space` follows such calls
in rounds, during which no page is placed. It uses three more modules for that:

    threads      Stops each calling thread at the end of its call, until the round is over.
    changes      Works out what the calls of a round did to the missing pages.
    forks        Finds the missing pages that a forked child must not inherit.
"""
