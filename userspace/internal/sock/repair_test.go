package sock

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// The bits of tcpi_options.
const hasTimestamps, hasSACK = 1, 2

const testMSS = 1200

func establish(t *testing.T, from, to netip.AddrPort, self, peer contract.Announcement) FD {
	t.Helper()
	fd, err := OpenTransparent(model.FamilyOf(from.Addr()), unix.SOCK_STREAM, unix.IPPROTO_TCP)
	must(t, err)
	t.Cleanup(fd.Close)
	must(t, fd.Establish(&contract.Route{From: from, To: to}, &self, &peer, testMSS))
	return fd
}

func connOf(t *testing.T, fd FD) net.Conn {
	copied, err := unix.Dup(int(fd))
	must(t, err)
	file := os.NewFile(uintptr(copied), "socket")
	defer file.Close()
	conn, err := net.FileConn(file)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return conn
}

func TestTwoEstablishedSocketsTalk(t *testing.T) {
	all := contract.Announcement{Scales: true, Scale: 7, SACK: true, Timestamps: true}
	smallerScale := contract.Announcement{Scales: true, Scale: 2, SACK: true, Timestamps: true}
	random := rand.NewChaCha8([32]byte{1})
	for name, c := range map[string]struct {
		client, server contract.Announcement
		options        uint8
		// scales holds the client's send scale in its low four bits, and its receive scale in the others.
		scales uint8
	}{
		"no options":      {},
		"all options":     {all, smallerScale, hasTimestamps | hasSACK, 0x72},
		"only one asks":   {client: all},
		"some are agreed": {all, contract.Announcement{SACK: true}, hasSACK, 0},
	} {
		for _, family := range model.Families() {
			t.Run(name+"/"+family.String(), func(t *testing.T) {
				// The client's numbers wrap during the test.
				c.client.ISN, c.client.Window = 1<<32-1000, 30000
				c.server.ISN, c.server.Window = uint32(random.Uint64()), 20000
				here, there := netip.AddrPortFrom(Loopback(family), 4000), netip.AddrPortFrom(Loopback(family), 80)
				client := establish(t, here, there, c.client, c.server)
				server := establish(t, there, here, c.server, c.client)
				// Neither may stay in TIME_WAIT, since the next case has the same addresses.
				must(t, errors.Join(client.ResetOnClose(true), server.ResetOnClose(true)))

				info, err := unix.GetsockoptTCPInfo(int(client), unix.SOL_TCP, unix.TCP_INFO)
				must(t, err)
				if info.Segs_out > 0 || info.Snd_wnd != uint32(c.server.Window) || info.Snd_mss > testMSS ||
					info.Options&(hasTimestamps|hasSACK) != c.options || scalesOf(info) != c.scales {
					t.Errorf("the client has the scales %#x, and %+v", scalesOf(info), info)
				}
				expectStream(t, connOf(t, client), connOf(t, server), random)
				expectStream(t, connOf(t, server), connOf(t, client), random)
			})
		}
	}
}

// scalesOf reads the byte after tcpi_options, for which package unix has no field.
func scalesOf(info *unix.TCPInfo) uint8 {
	return *(*uint8)(unsafe.Add(unsafe.Pointer(&info.Options), 1))
}

func expectStream(t *testing.T, from, to net.Conn, random io.Reader) {
	t.Helper()
	sent, got := make([]byte, 1<<20), make([]byte, 1<<20)
	_, err := io.ReadFull(random, sent)
	must(t, err)
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(sent)
		written <- err
	}()
	_, err = io.ReadFull(to, got)
	must(t, errors.Join(err, <-written))
	if !bytes.Equal(got, sent) {
		t.Error("the stream arrived changed")
	}
}
