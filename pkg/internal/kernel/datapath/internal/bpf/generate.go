// Package bpf holds the compiled eBPF object and the Go form of its types. Both
// are generated from bpf/ by `make generate`, and committed so that building
// sluice needs only Go.
package bpf

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel -tags linux -output-stem sluice -type message -type operation -type status -type outcome -type task -type reason -type verdict -type carrier -type link_flag -type address_flag -type range_kind -type relay_socket -type stream_flag -type event -type loosening -type event_kind -type label -type label_kind -type flow_state -type format1_program -type tag -type target -type capture -type leg -type side -type home_slots -type stage -type dns_limit -type algorithm -type endpoint_set -type line -type cause -type ending -type handshake_buckets -type frontend_kind -type call -type flow -type stream -type half -type decision -type sweep -type tuple C ../../../../../../bpf/sluice.c -- -mcpu=v3 -Wall -Wextra -Wno-unused-parameter -Wno-sign-compare -Wno-missing-field-initializers -Werror -fno-strict-aliasing -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include/aarch64-linux-gnu
