/* Fuzzes frames and requests on a socket, with the CPU backend running what gets through.
 *
 * The input is messages, each after a byte that gives its length. After a length of 255 the rest
 * goes to the socket as it is. */
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/live_daemon.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint32_t id = live_connect();
    for (const uint8_t *end = data + size; data < end;) {
        size_t length = *data++, rest = (size_t)(end - data);
        if (length == UINT8_MAX) {
            live_send(data, rest);
            break;
        }
        live_send_request(id++, data, MIN(length, rest), -1);
        data += MIN(length, rest);
        /* Some requests arrive while others run, and some find the connection idle. */
        if (length % 2)
            live_settle();
    }
    live_settle();
    live_disconnect();
    return 0;
}
