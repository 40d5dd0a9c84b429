# The libraries come built. `make -B` builds them again from src/, with GCC or Clang as CC, and
# `make example` builds the example. The flags must stay: the results depend on them.
$settings
OBJECTS = $(SOURCES:.c=.o)

all: lib$(NAME).so lib$(NAME).a

example: example.c lib$(NAME).a
	$(CC) $(CFLAGS) -o $@ example.c lib$(NAME).a $(LIBS)

lib$(NAME).so: src/whole.o
	$(CC) $(LDFLAGS) -shared -o $@ $< $(SHARED_FLAGS) $(LIBS)

lib$(NAME).a: src/whole.o
	rm -f $@
	$(AR) rcs $@ $<

# Only the header's names stay global, so that several models link into one program. objcopy
# could not hide the others in objects for link-time optimization.
src/whole.o: $(OBJECTS)
	$(CC) -r -nostdlib -o $@ $^
	$(OBJCOPY) --localize-hidden $@

%.o: %.c
	$(CC) $(CFLAGS) $(FLAGS) -fno-lto -c $< -o $@

clean:
	rm -f example src/whole.o $(OBJECTS)

.PHONY: all clean
.SECONDARY:
.DELETE_ON_ERROR:
