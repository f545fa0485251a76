%% Takes one exchange's waiting messages from the delayed-message plugin, on every node, and prints them.
%% Nothing is deleted. A message is filed under a key that the plugin's timers never look for, so the plugin
%% no longer delivers it, and a later run prints it again.
Fail = fun(Format, Values) -> exit(iolist_to_binary(io_lib:format(Format, Values))) end,
Nodes = rabbit_nodes:all(),
Ask = fun(Node, Fun) ->
    case rpc:call(Node, erlang, apply, [Fun, []], infinity) of
        {badrpc, Why} -> Fail("~s failed: ~0P. Every node must be running, with the plugin", [Node, Why, 8]);
        Answer -> Answer
    end
end,
Everywhere = fun(Fun) -> [Ask(Node, Fun) || Node <- Nodes] end,
%% Older releases of the plugin have no function that names the tables.
Table = fun() -> list_to_atom("rabbit_delayed_message" ++ atom_to_list(node())) end,
Index = fun() -> list_to_atom(atom_to_list(Table()) ++ "_index") end,
Select = fun(Key, Guards, Result) ->
    mnesia:dirty_select(Table(), [{{delay_entry, Key, '_', '_'}, Guards, [Result]}])
end,

%% The messages of a deleted exchange stay in the table, so they can still be rescued.
Known = lists:usort(
    [element(2, X) || X <- rabbit_exchange:list(), element(3, X) == 'x-delayed-message'] ++
    lists:append(Everywhere(fun() ->
        lists:usort(Select({delay_key, '_', '$1'}, [], {element, 2, '$1'}) ++ Select({mqdelay, '_', '$1'}, [], '$1'))
    end))),
{resource, Host, exchange, Name} = Source =
    case [S || {resource, H, _, N} = S <- Known, lists:member(VHost, [any, H]), lists:member(From, [any, N])] of
        [One] -> One;
        _ -> Fail("Choose one delayed exchange, with the options of export-script. The cluster has: ~s",
                  [lists:join("; ", [["--from ", N, " --vhost ", H] || {_, H, _, N} <- Known])])
    end,
IsOurs = {'=:=', {element, 2, '$2'}, {const, Source}},
TakenTimes = fun() -> Select({mqdelay, '$1', Source}, [], '$1') end,

%% This runs in the plugin's own process, so a message is either delivered or moved, never both.
InPlugin = fun(Work) -> sys:replace_state(rabbit_delayed_message, fun(State) -> Work(), State end, infinity) end,
Move = fun(Old, New) ->
    [mnesia:dirty_write(Table(), setelement(2, Entry, New)) || Entry <- mnesia:dirty_read(Table(), Old)],
    mnesia:dirty_delete(Table(), Old)
end,
TakeAll = fun
    Next('$end_of_table') -> ok;
    Next({Keys, Rest}) ->
        InPlugin(fun() ->
            [begin Move(Key, {mqdelay, Due, Source}), mnesia:dirty_delete(Index(), Key) end
             || {delay_key, Due, _} = Key <- Keys]
        end),
        Next(ets:select(Rest))
end,
Take = fun() ->
    IsLater = {'>=', '$1', case LeaveMs of 0 -> 0; _ -> erlang:system_time(millisecond) + LeaveMs end},
    TakeAll(ets:select(Index(), [{{delay_index, {delay_key, '$1', '$2'}, '_'}, [IsOurs, IsLater], [{element, 2, '$_'}]}], 200)),
    %% On disk before it is printed, or a crash would give it back to the plugin.
    ok = mnesia:sync_log(),
    {length(TakenTimes()), length(Select({delay_key, '_', '$2'}, [IsOurs], true))}
end,
GiveBack = fun() ->
    {ok, Exchange} = rabbit_exchange:lookup(Source),
    Times = TakenTimes(),
    [InPlugin(fun() ->
        mnesia:dirty_write(Index(), {delay_index, {delay_key, Due, Exchange}, true}),
        Move({mqdelay, Due, Source}, {delay_key, Due, Exchange})
     end) || Due <- lists:usort(Times)],
    ok = mnesia:sync_log(),
    rabbit_delayed_message:go(),
    length(Times)
end,

%% The first two forms were stored before RabbitMQ 3.13.
Open = fun
    Unwrap(Stored) when element(1, Stored) == delivery -> Unwrap(element(5, Stored));
    Unwrap({basic_message, _, Keys, Content, _, _}) -> {Keys, Content};
    Unwrap(Stored) -> {mc:routing_keys(Stored), mc:protocol_state(mc:convert(mc_amqpl, Stored))}
end,
Quote = fun(Text) -> [$", rabbit_http_util:quote_plus(Text), $"] end,
Line = fun({delay_entry, {mqdelay, Due, _}, Stored, Ref}) ->
    {Keys, Content} = Open(Stored),
    {content, _, Properties, _, _, Fragments} = rabbit_binary_parser:ensure_content_decoded(Content),
    ["{\"id\":\"", base64:encode(binary:part(erlang:md5(term_to_binary({Due, Ref})), 0, 12)),
     "\",\"due_ms\":", integer_to_binary(Due),
     ",\"routing_keys\":[", lists:join(",", lists:map(Quote, Keys)),
     "],\"properties\":\"", base64:encode(iolist_to_binary(rabbit_framing_amqp_0_9_1:encode_properties(Properties))),
     "\",\"body\":\"", base64:encode(iolist_to_binary(lists:reverse(Fragments))), "\"}\n"]
end,
Print = fun() ->
    io:put_chars(lists:foldl(fun(Due, Lines) ->
        More = iolist_to_binary([Lines | lists:map(Line, mnesia:dirty_read(Table(), {mqdelay, Due, Source}))]),
        case byte_size(More) > 16384 of true -> io:put_chars(More), <<>>; false -> More end
    end, <<>>, lists:usort(TakenTimes())))
end,

case Undo of
    true ->
        io:format("The plugin has ~b messages back~n", [lists:sum(Everywhere(GiveBack))]);
    false ->
        {Taken, Left} = lists:unzip(Everywhere(Take)),
        io:format("{\"mqdelay_export\":1,\"vhost\":~s,\"exchange\":~s,\"messages\":~b,\"left\":~b}~n",
                  [Quote(Host), Quote(Name), lists:sum(Taken), lists:sum(Left)]),
        Everywhere(Print),
        ok
end.
