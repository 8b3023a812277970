package transparency

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"net/textproto"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// TFTP and FTP send a file on a second flow, to or from a port that no Service lists. conntrack's helpers read the
// first flow, and translate the second in the same way.

const file = "the file's contents"

// withHelper publishes a Service for a pod on the proxy's node, and gives its flows a helper. The node then forwards
// nothing else to or from that pod. It returns the paths to the Service.
func withHelper(t *testing.T, w *world, helper string, protocol lab.Protocol, endpoint lab.Endpoint) paths {
	service := onPort(w.Service(helper, endpoint), int32(endpoint.Port)).WithLoadBalancer()
	w.publish(t, service)
	keyword := strings.ToLower(string(protocol))
	port := fmt.Sprintf("%s dport %d", keyword, endpoint.Port)
	assign := fmt.Sprintf("%s ct helper set %q", port, "transfer")
	addTable(t, w.node.Host,
		fmt.Sprintf("ct helper transfer { type %q protocol %s; }", helper, keyword),
		chain("filter prerouting 0", assign),
		chain("filter output 0", assign),
		chain("filter forward 0", acceptReplies, port+" accept",
			both("$ip saddr %s drop", endpoint.Addresses), both("$ip daddr %s drop", endpoint.Addresses)))
	return slices.Concat(
		between(w.pod.Host, service.ClusterIP),
		between(w.Outside, service.LoadBalancerIP),
		between(w.node.Host, service.ClusterIP)).only(protocol)
}

const (
	tftpRequest = "\x00\x01file\x00octet\x00"
	tftpData    = "\x00\x03\x00"
	tftpAck     = "\x00\x04\x00"
)

// tftpBlocks are the file's two packets. A short one is the last.
var tftpBlocks = []string{tftpData + "\x01" + strings.Repeat("x", 512), tftpData + "\x02" + file}

func tftpWorksWithItsHelper(t *testing.T, w *world) {
	pod := w.node.AddPod(t, "tftp")
	endpoint := handleUDP(t, pod.Host, 69, func(request datagram) {
		socket, err := pod.ListenUDP(pod.At(lab.FamilyOf(request.from.Addr()), 0))
		if err != nil {
			return
		}
		defer socket.Close()
		_, err = exchange(socket, request.from, tftpBlocks[0])
		if err == nil {
			_, _ = socket.WriteToUDPAddrPort([]byte(tftpBlocks[1]), request.from)
		}
	})
	withHelper(t, w, "tftp", lab.UDP, endpoint).check(t, fetchByTFTP)
}

func fetchByTFTP(p path) error {
	socket, err := p.from.ListenUDP(p.from.At(p.family(), 0))
	if err != nil {
		return err
	}
	defer socket.Close()
	to := p.to
	for i, message := range []string{tftpRequest, tftpAck + "\x01"} {
		block, err := exchange(socket, to, message)
		if err != nil {
			return fmt.Errorf("wait for block %d: %w", i+1, err)
		}
		if block.from.Addr() != p.to.Addr() || string(block.payload) != tftpBlocks[i] {
			return fmt.Errorf("block %d came from %s as %q", i+1, block.from, block.payload)
		}
		to = block.from
	}
	return nil
}

func passiveFTPWorksWithItsHelper(t *testing.T, w *world) {
	pod := w.node.AddPod(t, "ftp")
	endpoint := pod.Handle(t, 21, func(conn *net.TCPConn) { _ = serveFTP(pod.Host, conn) })
	withHelper(t, w, "ftp", lab.TCP, endpoint).check(t, fetchByFTP)
}

// serveFTP plays the server's part in fetchByFTP.
func serveFTP(host *lab.Host, conn *net.TCPConn) error {
	own := conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
	listener, err := host.ListenTCP(netip.AddrPortFrom(own, 0))
	if err != nil {
		return err
	}
	defer listener.Close()
	_ = listener.SetDeadline(time.Now().Add(lab.Patience))
	go func() {
		data, err := listener.Accept()
		if err == nil {
			_, _ = io.WriteString(data, file)
			_ = data.Close()
		}
	}()

	port := listener.Addr().(*net.TCPAddr).Port
	octets := strings.ReplaceAll(own.String(), ".", ",")
	replies := map[string]string{
		"PASV": fmt.Sprintf("227 Entering Passive Mode (%s,%d,%d)", octets, port>>8, port&0xff),
		"EPSV": fmt.Sprintf("229 Entering Extended Passive Mode (|||%d|)", port),
		"QUIT": "221 Goodbye",
	}
	session := textproto.NewConn(conn)
	_ = session.PrintfLine("220 Ready")
	for {
		command, err := session.ReadLine()
		if err != nil {
			return err
		}
		_ = session.PrintfLine("%s", replies[command])
	}
}

func fetchByFTP(p path) error {
	conn, err := p.from.Dial(lab.TCP, p.to, lab.Patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(lab.Patience))
	session := textproto.NewConn(conn)
	_, _, err = session.ReadCodeLine(220)
	if err != nil {
		return fmt.Errorf("read the greeting: %w", err)
	}
	offered, err := enterPassiveMode(session, p.to.Addr())
	if err != nil {
		return fmt.Errorf("enter passive mode: %w", err)
	}
	if offered.Addr() != p.to.Addr() {
		return fmt.Errorf("the server's offer names %s", offered)
	}

	data, err := p.from.Dial(lab.TCP, offered, lab.Patience)
	if err != nil {
		return fmt.Errorf("open the data connection: %w", err)
	}
	defer data.Close()
	_ = data.SetDeadline(time.Now().Add(lab.Patience))
	got, err := io.ReadAll(data)
	if err != nil || string(got) != file {
		return fmt.Errorf("the data connection gave %q: %w", got, err)
	}
	// The helper changed the length of the offer, so this works only if it still adjusts sequence numbers.
	_ = session.PrintfLine("QUIT")
	_, _, err = session.ReadCodeLine(221)
	return err
}

// enterPassiveMode returns where the server waits for the data connection. Only the offer of IPv4 holds an address.
func enterPassiveMode(session *textproto.Conn, server netip.Addr) (netip.AddrPort, error) {
	command := "EPSV"
	if server.Is4() {
		command = "PASV"
	}
	_ = session.PrintfLine("%s", command)
	_, offer, err := session.ReadCodeLine(22)
	if err != nil {
		return netip.AddrPort{}, err
	}
	_, offer, _ = strings.Cut(offer, "(")
	if server.Is6() {
		var port uint16
		_, err = fmt.Sscanf(offer, "|||%d|)", &port)
		return netip.AddrPortFrom(server, port), err
	}
	var addr [4]byte
	var high, low uint16
	_, err = fmt.Sscanf(offer, "%d,%d,%d,%d,%d,%d)", &addr[0], &addr[1], &addr[2], &addr[3], &high, &low)
	return netip.AddrPortFrom(netip.AddrFrom4(addr), high<<8|low), err
}
