package dns

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/internal/contract"
)

const testPatience = 30 * time.Second

// server plays an endpoint on its end of a connection.
type server func(conn *dns.Conn)

type testEndpoints struct {
	t       *testing.T
	servers []server
	outrun  chan Leg
}

func (e *testEndpoints) Dial(_ context.Context, leg Leg) (net.Conn, error) {
	if int(leg) >= len(e.servers) {
		return nil, errors.New("no such endpoint")
	}
	near, far := tcpPair(e.t)
	go func() {
		defer far.Close()
		e.servers[leg](&dns.Conn{Conn: far})
	}()
	return near, nil
}

func (*testEndpoints) EndpointOf(leg Leg) netip.AddrPort { return endpointOf(leg) }

func (e *testEndpoints) Outrun(leg Leg) { e.outrun <- leg }

func tcpPair(t *testing.T) (near, far *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err == nil {
		defer listener.Close()
		address, _ := listener.Addr().(*net.TCPAddr)
		near, err = net.DialTCP("tcp", nil, address)
	}
	if err == nil {
		far, err = listener.AcceptTCP()
	}
	if err != nil {
		t.Error(err)
	}
	return near, far
}

func serving(z zone, delay time.Duration) server {
	return func(conn *dns.Conn) {
		for query, err := conn.ReadMsg(); err == nil; query, err = conn.ReadMsg() {
			time.Sleep(delay)
			_ = conn.WriteMsg(z.answer(query))
		}
	}
}

func frozen(conn *dns.Conn) { _, _ = io.Copy(io.Discard, conn.Conn) }

// streamTest is a client's end of ServeStream.
type streamTest struct {
	*world
	*testEndpoints
	tcp    *net.TCPConn
	conn   *dns.Conn
	cancel context.CancelFunc
	result chan error
}

func startStream(t *testing.T, servers ...server) *streamTest {
	t.Helper()
	client, accepted := tcpPair(t)
	ctx, cancel := context.WithCancel(t.Context())
	s := &streamTest{
		world:         newWorld(t, testConfig(contract.DNSRetry)),
		testEndpoints: &testEndpoints{t: t, servers: servers, outrun: make(chan Leg, 16)},
		tcp:           client, conn: &dns.Conn{Conn: client}, cancel: cancel, result: make(chan error, 1),
	}
	t.Cleanup(func() { cancel(); _ = client.Close() })
	if err := client.SetDeadline(time.Now().Add(testPatience)); err != nil {
		t.Fatal(err)
	}
	go func() {
		defer accepted.Close()
		s.result <- s.resolver.ServeStream(ctx, accepted, prodPod, 1, s.testEndpoints)
	}()
	return s
}

func (s *streamTest) write(name string, qtype uint16) {
	s.world.t.Helper()
	if err := s.conn.WriteMsg(s.question(name, qtype)); err != nil {
		s.world.t.Fatal(err)
	}
}

func (s *streamTest) read() *dns.Msg {
	s.world.t.Helper()
	reply, err := s.conn.ReadMsg()
	if err != nil {
		s.world.t.Fatal(err)
	}
	return reply
}

func (s *streamTest) wantEnd(clean bool) {
	t := s.world.t
	t.Helper()
	select {
	case err := <-s.result:
		if (err == nil) != clean || s.resolver.Stats().Pending != 0 {
			t.Errorf("ended with %v and %+v", err, s.resolver.Stats())
		}
	case <-time.After(testPatience):
		t.Error("the stream did not end")
	}
}

func TestStreamAnswersPipelinedQueriesAfterAHalfClose(t *testing.T) {
	s := startStream(t, serving(append(parseZone(t, testZone), manyAddresses(t, "big.corp.example.", 500)...), 0))
	var frames []byte
	for _, name := range []string{"big.", "db.", common} {
		query := pack(t, s.question(name, dns.TypeA))
		frames = append(binary.BigEndian.AppendUint16(frames, uint16(len(query))), query...)
	}
	for piece := range slices.Chunk(frames, 7) {
		if _, err := s.tcp.Write(piece); err != nil {
			t.Fatal(err)
		}
	}
	if err := s.tcp.CloseWrite(); err != nil {
		t.Fatal(err)
	}
	answers := make([]int, 3)
	for range answers {
		reply := s.read()
		answers[reply.Id-1] = len(reply.Answer)
	}
	if want := []int{501, 2, 1}; !slices.Equal(answers, want) {
		t.Errorf("got %v records, want %v", answers, want)
	}
	s.wantEnd(true)
}

func TestStreamHedgesPastAFrozenEndpoint(t *testing.T) {
	s := startStream(t, frozen, serving(parseZone(t, testZone), 0))
	s.write("db.", dns.TypeA)
	if got, outrun := summary(s.read()), <-s.outrun; got != "NOERROR "+common+" 10.96.0.1" || outrun != 0 {
		t.Errorf("got %q, with leg %d outrun", got, outrun)
	}
}

func TestStreamAcceptsASlowAnswerWhenTheHedgeCannotDial(t *testing.T) {
	s := startStream(t, serving(parseZone(t, testZone), 3*hedgeDelay))
	s.write(common, dns.TypeA)
	if got := summary(s.read()); got != commonFound {
		t.Errorf("got %q", got)
	}
}

func TestStreamPassesAZoneTransferAfterAHalfClose(t *testing.T) {
	s := startStream(t, func(conn *dns.Conn) {
		query, err := conn.ReadMsg()
		frozen(conn)
		for i := 0; err == nil && i < 3; i++ {
			err = conn.WriteMsg(new(dns.Msg).SetReply(query))
		}
	})
	s.write("cluster.local.", dns.TypeAXFR)
	if err := s.tcp.CloseWrite(); err != nil {
		t.Fatal(err)
	}
	for range 3 {
		s.read()
	}
	s.wantEnd(true)
}

func TestStreamEnds(t *testing.T) {
	t.Run("no endpoint", func(t *testing.T) { startStream(t).wantEnd(false) })
	t.Run("the endpoint closes", func(t *testing.T) { startStream(t, func(*dns.Conn) {}).wantEnd(true) })
	t.Run("the endpoint resets", func(t *testing.T) {
		s := startStream(t, func(conn *dns.Conn) {
			_, _ = conn.ReadMsg()
			if tcp, ok := conn.Conn.(*net.TCPConn); ok {
				_ = tcp.SetLinger(0)
			}
		})
		s.write(common, dns.TypeA)
		s.wantEnd(false)
	})
	t.Run("the client stops within a message", func(t *testing.T) {
		s := startStream(t, frozen)
		if _, err := s.tcp.Write([]byte{0, 30, 1}); errors.Join(err, s.tcp.CloseWrite()) != nil {
			t.Fatal(err)
		}
		s.wantEnd(false)
	})
}

func TestCancelledStreamAnswersWhatIsPending(t *testing.T) {
	for _, answers := range []bool{true, false} {
		asked, answer := make(chan struct{}), parseZone(t, testZone).answer
		s := startStream(t, func(conn *dns.Conn) {
			query, err := conn.ReadMsg()
			close(asked)
			time.Sleep(5 * endQuiet)
			if answers && err == nil {
				_ = conn.WriteMsg(answer(query))
			}
			frozen(conn)
		})
		s.write(common, dns.TypeA)
		<-asked
		s.cancel()
		if answers && summary(s.read()) != commonFound {
			t.Error("got a wrong answer")
		}
		s.wantEnd(true)
	}
}
