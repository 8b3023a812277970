package httpd

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Listeners are listening sockets, by the address that their site asked for.
type Listeners map[netip.AddrPort]net.Listener

// Close closes every socket that is still open.
func (l Listeners) Close() {
	for _, listener := range l {
		_ = listener.Close()
	}
}

// listen uses the inherited socket, or makes one when that is nil.
func listen(addr netip.AddrPort, oneFamily bool, inherited net.Listener) (*net.TCPListener, error) {
	if inherited != nil {
		return asTCP(inherited, nil)
	}
	network := "tcp"
	if oneFamily {
		network = map[model.Family]string{model.IPv4: "tcp4", model.IPv6: "tcp6"}[model.FamilyOf(addr.Addr())]
	}
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	return asTCP(config.Listen(context.Background(), network, addr.String()))
}

// Duplicate returns a second listener on the same socket, which stays open when the first is closed. listener.File
// would put the shared socket in blocking mode for a moment, and an accept that began then could block for ever.
func Duplicate(listener syscall.Conn) (net.Listener, error) {
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, err
	}
	var copied int
	closed := raw.Control(func(fd uintptr) { copied, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(closed, err); err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(copied), "listener")
	defer file.Close()
	return net.FileListener(file)
}

func asTCP(listener net.Listener, err error) (*net.TCPListener, error) {
	if err != nil {
		return nil, err
	}
	tcp, ok := listener.(*net.TCPListener)
	if !ok {
		_ = listener.Close()
		return nil, errors.New("the inherited socket is not a TCP listener")
	}
	return tcp, nil
}
