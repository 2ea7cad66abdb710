// The one file that knows where make has put read_table. It is compiled alone, so that the others know no such path.
#ifndef TITANITE_ARROW_FOLDER
#define TITANITE_ARROW_FOLDER ""
#endif

namespace titanite {

extern const char* const built_arrow_folder = TITANITE_ARROW_FOLDER;

}  // namespace titanite
