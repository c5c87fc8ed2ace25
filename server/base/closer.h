/* Closes descriptors on a worker: the last close of a large memfd frees its pages, and one that a
 * client passed may block for as long as the client likes. */
#pragma once

/* Takes the descriptor and sets it to -1, which it may be already. */
void close_later(int *fd);
