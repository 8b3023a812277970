// Prints what c-ares makes of a name, a line for each address.
#include <ares.h>
#include <netdb.h>
#include <stdio.h>
#include <sys/select.h>

static void print(void *unused, int status, int timeouts, struct ares_addrinfo *found)
{
	char text[64];

	if (status) {
		puts(status == ARES_ENOTFOUND ? "absent" : ares_strerror(status));
		return;
	}
	for (struct ares_addrinfo_node *node = found->nodes; node; node = node->ai_next)
		if (!getnameinfo(node->ai_addr, node->ai_addrlen, text, sizeof(text), NULL, 0, NI_NUMERICHOST))
			puts(text);
}

int main(int argc, char **argv)
{
	struct ares_addrinfo_hints hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
	ares_channel channel;

	if (argc != 2 || ares_init(&channel))
		return 1;
	ares_getaddrinfo(channel, argv[1], NULL, &hints, print, NULL);
	for (;;) {
		fd_set readers = {}, writers = {};
		struct timeval wait;
		int count = ares_fds(channel, &readers, &writers);

		if (!count)
			return 0;
		select(count, &readers, &writers, NULL, ares_timeout(channel, NULL, &wait));
		ares_process(channel, &readers, &writers);
	}
}
