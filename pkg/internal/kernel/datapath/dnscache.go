package datapath

import (
	"errors"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// dnsCache implements dnscache.Kernel. It holds the data path's maps by name.
type dnsCache map[string]*ebpf.Map

// DNSCache returns eBPF's half of the DNS cache.
func (d *Datapath) DNSCache() dnscache.Kernel { return dnsCache(d.collection.Maps) }

func toAsker(asker dnscache.Asker) *bpf.CDnsAsker {
	return &bpf.CDnsAsker{
		Client: toAddress(asker.Client), Frontend: toAddress(asker.Frontend.Addr()),
		Ifindex: asker.Link, Port: asker.Frontend.Port(),
	}
}

func (c dnsCache) PutLease(asker dnscache.Asker, lease dnscache.Lease) error {
	value := bpf.CDnsLease{Token: uint64(lease.Token), Until: toKernelTime(lease.Until)}
	return c[bpf.CMapDnsLeases].Put(toAsker(asker), &value)
}

func (c dnsCache) DeleteLease(asker dnscache.Asker) error {
	return ignoreAbsence(c[bpf.CMapDnsLeases].Delete(toAsker(asker)))
}

func toQuestion(token dnscache.Token, key dnscache.Key) *bpf.CDnsQuestion {
	question := &bpf.CDnsQuestion{Token: uint64(token)}
	copy(question.Query[:], key)
	// In the map's key, the query's size takes the place of the DNS message ID.
	question.Query[1] = uint8(len(key))
	return question
}

func (c dnsCache) PutAnswer(token dnscache.Token, answer *dnscache.Answer) error {
	value := bpf.CDnsAnswer{
		Received: toKernelTime(answer.Received), Seconds: uint8(answer.Life / time.Second),
		Header: answer.Header, Size: uint8(len(answer.Records)), TtlCount: uint8(len(answer.TTLs)),
		FirstAddress: uint8(answer.Shuffle.First), AddressCount: uint8(answer.Shuffle.Count),
		AddressSize: uint8(answer.Shuffle.Size), EchoesCookie: answer.EchoesCookie,
	}
	if len(answer.Key) > int(bpf.CDnsLimitDNS_QUERY_SIZE) ||
		len(answer.Records) > len(value.Records) || len(answer.TTLs) > len(value.TtlAt) {
		return dnscache.ErrTooLarge
	}
	copy(value.Records[:], answer.Records)
	for i, at := range answer.TTLs {
		value.TtlAt[i] = uint8(at)
	}
	return c[bpf.CMapDnsAnswers].Put(toQuestion(token, answer.Key), &value)
}

func (c dnsCache) DeleteAnswer(token dnscache.Token, key dnscache.Key) error {
	return ignoreAbsence(c[bpf.CMapDnsAnswers].Delete(toQuestion(token, key)))
}

func (c dnsCache) Contents() (map[dnscache.Asker]dnscache.Lease, map[dnscache.Token][]*dnscache.Answer, error) {
	leases, answers := map[dnscache.Asker]dnscache.Lease{}, map[dnscache.Token][]*dnscache.Answer{}
	err := errors.Join(
		each(c, bpf.CMapDnsLeases, func(key bpf.CDnsAsker, value bpf.CDnsLease) {
			frontend := netip.AddrPortFrom(fromAddress(key.Frontend), key.Port)
			asker := dnscache.Asker{Link: key.Ifindex, Client: fromAddress(key.Client), Frontend: frontend}
			leases[asker] = dnscache.Lease{Token: dnscache.Token(value.Token), Until: fromKernelTime(value.Until)}
		}),
		each(c, bpf.CMapDnsAnswers, func(key bpf.CDnsQuestion, value bpf.CDnsAnswer) {
			token := dnscache.Token(key.Token)
			answers[token] = append(answers[token], fromAnswer(key, value))
		}),
	)
	return leases, answers, err
}

func fromAnswer(key bpf.CDnsQuestion, value bpf.CDnsAnswer) *dnscache.Answer {
	query := key.Query[:key.Query[1]]
	query[1] = 0
	answer := &dnscache.Answer{
		Key: dnscache.Key(query), Header: value.Header, Records: value.Records[:value.Size],
		Shuffle: dnscache.Shuffle{
			First: int(value.FirstAddress), Count: int(value.AddressCount), Size: int(value.AddressSize),
		},
		EchoesCookie: value.EchoesCookie,
		Received:     fromKernelTime(value.Received), Life: time.Duration(value.Seconds) * time.Second,
	}
	for _, at := range value.TtlAt[:value.TtlCount] {
		answer.TTLs = append(answer.TTLs, int(at))
	}
	return answer
}

func ignoreAbsence(err error) error {
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil
	}
	return err
}
