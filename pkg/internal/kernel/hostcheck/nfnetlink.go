package hostcheck

import (
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// nftSocket sends queries to nf_tables. It reuses one buffer, because reading a large firewall takes thousands of
// queries. After an error, replies may be left unread, so it must be closed.
type nftSocket struct {
	fd     int
	buffer []byte
}

var errNoNftables = errors.New("the kernel has no nf_tables")

// openNftables also returns the current generation. It loads the kernel's module if need be.
func openNftables() (s *nftSocket, generation uint32, err error) {
	const largestDatagram = 32 << 10
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err == nil {
		s = &nftSocket{fd, make([]byte, largestDatagram)}
		if generation, err = s.generation(); err == nil {
			return s, generation, nil
		}
		s.close()
	}
	if lacksSubsystem(err) {
		err = errNoNftables
	}
	return nil, 0, err
}

// lacksSubsystem reports whether err is how the kernel answers a request for a part of netfilter that it does not have.
func lacksSubsystem(err error) bool {
	return errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EOPNOTSUPP)
}

func (s *nftSocket) close() { _ = unix.Close(s.fd) }

// generation returns the number that each transaction in the network namespace raises. It is never 0.
func (s *nftSocket) generation() (generation uint32, err error) {
	err = s.ask(nftRequest(unix.NFT_MSG_GETGEN, unix.NLM_F_ACK, unix.AF_UNSPEC), func(_ uint8, reply attributes) {
		generation = reply.number(unix.NFTA_GEN_ID)
	})
	return generation, err
}

func nftRequest(operation, flags int, family uint8, filter ...*nl.RtAttr) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|operation, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family})
	for _, attribute := range filter {
		request.AddData(attribute)
	}
	return request
}

func textAttribute(kind int, text string) *nl.RtAttr {
	return nl.NewRtAttr(kind, nl.ZeroTerminated(text))
}

// ask sends a request for a dump or an acknowledgement, and calls visit with each reply, which is valid during the
// call.
//
// The kernel sets NLM_F_DUMP_INTR on a dump after any transaction in the namespace, and sluice makes one for each
// change of a Service. A long dump might never complete without that flag, so ask ignores it.
func (s *nftSocket) ask(request *nl.NetlinkRequest, visit func(family uint8, reply attributes)) error {
	if _, err := unix.Write(s.fd, request.Serialize()); err != nil {
		return err
	}
	for {
		n, err := unix.Read(s.fd, s.buffer)
		if err != nil {
			return err
		}
		messages, err := syscall.ParseNetlinkMessage(s.buffer[:n])
		if err != nil {
			return err
		}
		for _, message := range messages {
			switch {
			case len(message.Data) < nl.SizeofNfgenmsg:
				return unix.EBADMSG
			case message.Header.Type == unix.NLMSG_DONE || message.Header.Type == unix.NLMSG_ERROR:
				return statusOf(message)
			}
			visit(message.Data[0], message.Data[nl.SizeofNfgenmsg:])
		}
	}
}

// statusOf returns the error in the message that ends an answer, or nil.
func statusOf(last syscall.NetlinkMessage) error {
	if code := int32(binary.NativeEndian.Uint32(last.Data)); code < 0 {
		return unix.Errno(-code)
	}
	return nil
}
