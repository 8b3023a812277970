package userspace

import (
	"log/slog"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/contract/fake"
)

// Whatever a predecessor sends, Import must not panic, and every descriptor must be closed in the end.
func FuzzSnapshot(f *testing.F) {
	const peers = `"client":{"addr":"10.0.0.1:1","socket":0,"held":"aGk="},"endpoint":{"addr":"10.0.0.2:2","socket":1,"fault":104}`
	for _, seed := range []string{
		`{"version":1,"tcp":{"connections":[{"flow":4294967297,"frontend":"10.96.0.1:80",` + peers + `}]}}`,
		`{"version":1,"tcp":{"connections":[{` + peers + `},{` + peers + `}]}}`,
		`{"version":1,"tcp":{"connections":[{"set":7}]}}`,
		`{"version":2,"namespace":2,"tcp":{"listeners":{"4":0},"dials":[{"flow":1,"syn":"AAAA"}]},"udp":{"6":{"clients":9}}}`,
		`{"version":3}`, `[]`, ``,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, state []byte) {
		relay, err := New(contract.Config{Kernel: fake.New(), Log: slog.New(slog.DiscardHandler), Loops: 1})
		if err != nil {
			t.Fatal(err)
		}
		snapshot, watched := &contract.Snapshot{State: state}, []int{}
		for range 3 {
			pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
			if err != nil {
				t.Fatal(err)
			}
			defer unix.Close(pair[1])
			snapshot.Descriptors, watched = append(snapshot.Descriptors, pair[0]), append(watched, pair[1])
		}
		_ = relay.Import(snapshot)
		relay.Release()
		for i, fd := range watched {
			// The namespace's descriptor is closed in the background.
			polled := []unix.PollFd{{Fd: int32(fd)}}
			for tries := 0; polled[0].Revents&unix.POLLHUP == 0; tries++ {
				if tries == 100 {
					t.Fatalf("descriptor %d is still open", i)
				}
				_, _ = unix.Poll(polled, 100)
			}
		}
	})
}
