/* Python as it is when the interpreter lives in libpython. */
int Py_BytesMain(int, char **);
int main(int count, char **arguments) { return Py_BytesMain(count, arguments); }
