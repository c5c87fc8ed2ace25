/* Making and closing the library's descriptors. */
#pragma once

/* Held while a descriptor or a connection comes or goes, so that a fork in another thread finds
 * each where it belongs. */
void descriptors_lock(void);
void descriptors_unlock(void);

/* Like the lock, around calls that make descriptors. These then get none of the numbers 0 to 2,
 * where a program that has closed its standard streams may still write. Both keep errno. */
void descriptors_begin(void);
void descriptors_end(void);

void descriptor_close(int *descriptor);
