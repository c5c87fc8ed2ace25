/* What the first rows of a sheet say: where its header, its row names and its data are. */
#pragma once

#include "client/ctl/sheet.h"
#include "client/ctl/table.h"

struct layout {
    struct row header;    /* of no cells if there is none */
    size_t header_shift;  /* 1 where the header has no cell above the row names, as R writes it */
    size_t label_columns; /* so many at the left hold row names, or nothing */
    struct sheet data;    /* the rows below the header */
    /* The header, or else the first row of data, sets the number of cells. */
    size_t model_line, model_count;
};

/* Free the layout whether or not this succeeds. A failure is in sheet.error. */
bool layout_find(struct layout *layout, struct sheet sheet, const struct table_options *options);
/* Takes for the header the first row in which some delimiter leaves `name` as a cell, or else such
 * a comment at the top. False, with no error set, if there is none. */
bool layout_find_named(struct layout *layout, struct sheet sheet, const char *name, bool any_case);
void layout_free(struct layout *layout);

/* Empty if the column has none. */
static inline const char *layout_column_name(const struct layout *layout, size_t column) {
    return column < layout->header_shift ? ""
                                         : row_cell(&layout->header, column - layout->header_shift);
}
